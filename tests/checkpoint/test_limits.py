"""Stored models that go past a limit, lie about their content, or try to get out of their folder."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, SMALL

from gpt_mesh import InputError, files
from gpt_mesh.checkpoint import lookup, native
from gpt_mesh.checkpoint.native.retention import Retention
from gpt_mesh.config import limits
from gpt_mesh.mesh.shim import tf
from gpt_mesh.training.hooks.metrics_log import MetricsLog


@pytest.fixture
def manifest():
    shutil.copytree(ROOT / "tests/released/v1/run/checkpoint-00000002", "theirs")
    return json.loads(Path("theirs/checkpoint.json").read_text())


def sign(manifest):
    Path("theirs/checkpoint.json").write_text(json.dumps(manifest | {"checksum": native.checksum(manifest)}))


def refused(message):
    with pytest.raises(InputError, match=message):
        lookup.open_model("theirs")


def write_hugging_face(tensors=None, **config):
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text(json.dumps({"model_type": "gpt2"} | config))
    if tensors:
        header = json.dumps(tensors).encode()
        Path("theirs/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


def write_gpt_neo(tensors):
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text(json.dumps(SMALL | {"architecture": "gpt_neo"}))
    tf.raw_ops.SaveV2(
        prefix="theirs/model.ckpt-1",
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )


def test_a_checkpoint_names_no_file_outside_its_folder(manifest):
    shutil.copy("theirs/tokenizer.json", ".")
    manifest["files"]["../tokenizer.json"] = manifest["files"]["tokenizer.json"]
    sign(manifest)
    refused("outside its folder")


def test_a_checkpoint_is_not_believed_about_its_shapes(manifest):
    manifest["tensors"]["token_embedding"] = [2, 2]
    sign(manifest)
    with pytest.raises(InputError, match="token_embedding has another shape"):
        lookup.open_model("theirs").read("token_embedding", (2, 2), (slice(0, 2), slice(0, 2)))
    manifest["tensors"]["token_embedding"] = [2] * 17
    sign(manifest)
    refused("impossible shape")


@pytest.mark.parametrize("name", ["checkpoint.json", "tensors.index", "tokenizer.json", "config.json"])
def test_a_pipe_in_a_checkpoint_is_not_waited_for(manifest, name):
    Path("theirs", name).unlink(missing_ok=True)
    os.mkfifo(f"theirs/{name}")
    refused(f"{name}: .*(is a pipe|is missing)")


def test_a_checkpoint_made_of_links_opens_as_in_a_download_cache(manifest):
    Path("links").mkdir()
    for path in Path("theirs").iterdir():
        Path("links", path.name).symlink_to(path.resolve())
    assert lookup.open_model("links").progress.step == 2


def test_pruning_leaves_a_checkpoint_that_a_run_only_links_to(manifest):
    shutil.copytree("theirs", "run/checkpoint-00000003")
    Path("run/checkpoint-00000002").symlink_to("../theirs")
    Retention("run", keep=1).prune(best_step=None)
    assert os.listdir("run") == ["checkpoint-00000003"]
    assert lookup.open_model("theirs").progress.step == 2


def test_links_in_a_runs_folder_lead_no_write_or_removal_outside():
    Path("run").mkdir()
    Path("run/metrics.jsonl").symlink_to("../outside")
    with pytest.raises(InputError, match=r"run/metrics\.jsonl: is a link"):
        MetricsLog("run", 0).after_step({"step": 1})
    Path("run/checkpoint-00000001").symlink_to("..")
    files.remove("run/checkpoint-00000001")
    assert (os.listdir(), os.listdir("run")) == (["run"], ["metrics.jsonl"])


def test_a_pickle_is_never_loaded():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    write_hugging_face()
    Path("theirs/pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    refused("pickles")
    assert os.listdir() == ["theirs"]


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors"])
def test_an_index_names_no_shard_outside_its_folder(name):
    write_hugging_face()
    Path("theirs/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    refused("outside its folder")


ONE_FLOAT = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a": ONE_FLOAT, "b": ONE_FLOAT}, "tensors that overlap"),
        ({"a": ONE_FLOAT | {"shape": [1] * 17}}, "damaged header"),
        ({"a": ONE_FLOAT | {"shape": [-1, -1]}}, "damaged header"),
        ({"a": ONE_FLOAT | {"shape": [2**40], "data_offsets": [0, 2**42]}}, "cut short"),
        ({"a" * 1000: ONE_FLOAT}, "is not a safetensors file"),
    ],
)
def test_a_safetensors_header_is_not_believed(monkeypatch, tensors, message):
    monkeypatch.setattr(limits, "SAFETENSORS_HEADER_BYTES", 1000)
    write_hugging_face(tensors)
    refused(f"model.safetensors: .*{message}")


@pytest.mark.parametrize("key", ["num_hidden_layers", "hidden_size", "vocab_size"])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_huge_size_is_refused_under_its_hugging_face_name(model_type, key):
    write_hugging_face(model_type=model_type, **{key: 2**40})
    refused(f"config.json: {key}: must be at most")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"gpt2/wte": 1.0}, "no matrix gpt2/wte"),
        ({"gpt2/wte": [["text"]]}, "a weight is not a float"),
        ({"gpt2/wte": [[1.0]], "global_step": np.int64(-1)}, "step is negative"),
        ({"gpt2/wte": [[1.0]], "global_step": [1, 2]}, "is damaged"),
    ],
)
def test_a_gpt_neo_checkpoint_of_odd_tensors_is_refused(tensors, message):
    write_gpt_neo(tensors)
    refused(f"model.ckpt-1: .*{message}")


@pytest.mark.parametrize("name", ["config.json", "model.ckpt-1.index"])
def test_a_pipe_in_a_gpt_neo_folder_is_not_waited_for(name):
    write_gpt_neo({"gpt2/wte": [[1.0]]})
    Path("theirs", name).unlink()
    os.mkfifo(f"theirs/{name}")
    refused(f"{name}: is a pipe")
