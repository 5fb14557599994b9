"""Both notebooks, top to bottom in a kernel, with only their first cell's settings made small."""

import importlib.util
import json
import os
import re
import subprocess
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from support import ROOT, metrics_of

from gpt_mesh.host import accelerators

SMALL = {
    "n_layer": 1,
    "n_embd": 32,
    "n_ctx": 16,
    "train_batch_size": 4,
    "train_steps": 8,
    "precision": "float32",
}


def execute(name, **settings):
    """Returns all that the notebook printed, and its pictures."""
    notebook = nbformat.read(ROOT / "colab" / name, as_version=4)
    nbformat.validate(notebook)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    cell.source += f"\nSETTINGS |= {settings.pop('SETTINGS')!r}\nglobals().update({settings!r})"
    kernel = AsyncKernelManager(kernel_name="python3", ip="127.0.0.1")
    NotebookClient(notebook, km=kernel, timeout=900, startup_timeout=300).execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pictures = [
        output.data["image/svg+xml"] for output in outputs if "image/svg+xml" in output.get("data", {})
    ]
    return "".join(output.get("text", "") for output in outputs), pictures


@pytest.fixture(autouse=True)
def kernel_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    for name in "IPYTHONDIR", "JUPYTER_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize(
    ("name", "folder", "device", "extras"),
    [
        ("train.ipynb", "clone/colab", None, [""]),
        ("train.ipynb", ".", "attached_tpu", ["", "[tpu]"]),
        ("finetune.ipynb", ".", "nvidia_gpu_present", ["", "[gpu]"]),
    ],
)
def test_as_opened_it_finds_or_asks_for_the_clone_and_installs_the_runtimes_extra(
    monkeypatch, name, folder, device, extras
):
    for made in "gpt_mesh", "colab":
        Path("clone", made).mkdir(parents=True)
    clone, installed = os.path.abspath("clone"), []
    cells = [
        cell.source for cell in nbformat.read(ROOT / "colab" / name, 4).cells if cell.cell_type == "code"
    ]
    monkeypatch.chdir(folder)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setattr(subprocess, "run", lambda words, **_: installed.append(words[-1]))
    for finder in "attached_tpu", "nvidia_gpu_present":
        monkeypatch.setattr(accelerators, finder, lambda found=finder == device: found)
    exec("\n".join(cells[:2]), {"input": lambda _: "clone"} if folder == "." else {})
    assert installed == [clone + extra for extra in extras]


def test_one_notebook_goes_from_text_to_an_export_and_the_other_fine_tunes_that():
    printed, (picture,) = execute("train.ipynb", VOCAB_SIZE=300, NEW_TOKENS=4, PROMPT="Once", SETTINGS=SMALL)
    assert re.search(r"ok +resume", printed) and "FAILED" not in printed
    home = Path("gpt-mesh-runs/my-gpt")
    losses = metrics_of(home / "run", "loss")
    assert list(home.glob("data/*.tfrecords")) and re.search(r"fits +yes", printed)
    assert len(losses) == 8 and f"training loss {losses[-1]:.4f}" in picture and printed.count("Once") == 2
    assert json.loads((home / "export/config.json").read_text())["vocab_size"] == 300

    Path("short.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    settings = {key: SMALL[key] for key in ("n_ctx", "train_batch_size", "train_steps", "precision")}
    printed, (picture,) = execute(
        "finetune.ipynb",
        MODEL=str(home / "export"),
        PROMPT="Hi",
        CHECK=False,
        NEW_TOKENS=4,
        SETTINGS=settings | {"lr": 0.03, "train_steps": 90, "chat_template": "short.jinja"},
    )
    before, after = map(float, re.findall(r"held-out loss (\S+) -> (\S+)", printed)[0])
    # LoRA leaves the head as it is, and so young a model's has little to give.
    assert after < before - 0.1 and "held-out loss" in picture
    assert "[[Arr, 1 and 1 make 2, matey!<|endoftext|>]]" in printed
    ours, theirs = re.findall(r"gpt-mesh: +(.*)\ntransformers: (.*)", printed)[0]
    assert ours == theirs != ""
