"""A hub of our own on loopback, whose main branch moves."""

import functools
import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from checkpoint.test_hugging_face import saved
from support import random_ids, random_input_fn, small

from gpt_mesh import Estimator, hub

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def branches(monkeypatch, tmp_path):
    """Each commit is a folder."""
    branches = {"main": OLD, "next": NEW}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            commit = branches.get(revision, revision)
            path = tmp_path / commit / name
            self.content = path.read_bytes() if path.exists() else b""
            self.send_response(200 if path.exists() else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("ETag", hashlib.sha1(self.content).hexdigest())
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.content)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        download = functools.partial(huggingface_hub.hf_hub_download, **local)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield branches
        server.shutdown()


def test_all_files_come_from_the_commit_of_the_first(branches):
    for commit in OLD, NEW:
        Path(commit).mkdir()
        for name in "first", "second":
            Path(commit, name).write_text(commit)

    def read(repository, name):
        return Path(hub.download(repository, name)).read_text()

    assert read("some/model", "first") == OLD
    branches["main"] = NEW
    assert [read("some/model", name) for name in ("second", "first")] == [OLD, OLD]
    assert read("some/model@next", "first") == read(f"some/model@{NEW}", "second") == NEW
    assert hub.download("some/model", "third") is None


def test_a_run_stores_its_bases_commit_and_its_adapter_finds_that_after_the_branch_has_moved(branches):
    for commit, layers in (OLD, 1), (NEW, 2):
        saved("llama", num_hidden_layers=layers)
        shutil.move("theirs", commit)
    run = Estimator(small(init_from="hf:some/model", lora_rank=2, train_steps=1)).train(random_input_fn)
    branches["main"] = NEW
    shutil.rmtree("cache")
    hub._commits.clear()  # As on another machine.
    Estimator.load(run.config.model_path).export("adapter", "peft")
    stored = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (stored["base_model_name_or_path"], stored["revision"]) == ("some/model", OLD)
    ids = random_ids(2, 8)
    np.testing.assert_allclose(Estimator.load("adapter").logits(ids), run.logits(ids), atol=1e-5)
    assert Estimator.load("hf:some/model").config.n_layer == 2
