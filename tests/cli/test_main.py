import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, command, process, text_config_file


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "tiny", "n_layers=2"], 'Did you mean "n_layer"?'),
        (["train", "tiny", "epochs=2"], 'Did you mean "train_epochs"?'),
        (["train", "tiny", "max_steps=2"], 'Did you mean "train_steps"?'),
        (["train", "tiny", "walrus=2"], "--help` lists the keys"),
        (["train", "tiny", "lr=1e30"], "lr: 1e+30 is out of range"),
        (["train", "tiny", "lr=Infinity"], "lr: Infinity is out of range"),
        (["train", "tiny", "n_layer=4096", "n_embd=1048576"], "at least 5.4e+16 parameters, over the limit"),
        (["train", "tiny", "n_layer=4096", "n_embd=16384"], "does not fit"),
        (["train", "absent.json"], "absent.json: no such config file"),
        (["train", "tinny"], 'Did you mean "tiny"?'),
        (["train", "broken.json"], "broken.json: line 1, column"),
        (["train", "tiny", "datasets=absent.txt"], "absent.txt"),
        (["train", "gpt2_small"], "datasets: is not set"),
        (["train", "tiny", "lr"], "Write key=value"),
        (["train", "tiny", "--steps", "3"], "--steps"),
        (["sample", "runs/absent"], "runs/absent"),
        (["plan", "tiny", "--hardware", "h1000"], 'Did you mean "h100"?'),
        (["fly"], "invalid choice"),
    ],
)
def test_bad_input_gives_one_clear_message_and_status_2(capsys, arguments, message):
    Path("broken.json").write_text('{"n_layer": 2,}')
    status, out, err = command(capsys, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert not Path("runs").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "tiny", "n_layers=2"]])
def test_help_and_config_errors_do_not_wait_for_heavy_imports(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpt_mesh", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "gpt_mesh.config" in imported and not imported & {"tensorflow", "numpy", "tokenizers"}


def test_train_says_what_it_will_do_and_nothing_of_tensorflow():
    out, err = process("train", text_config_file("run", steps_per_sample=3)).communicate()
    labels = [line.split()[0] for line in err.splitlines()]
    assert labels == ["devices", "mesh", "model", "data", "steps", "folder", "step", "step", "Step"]
    assert "21,504 parameters" in err and "tok/s" in err
    assert out.startswith("held-out loss ") and "\nsample:\n" in out


def test_a_run_can_be_inspected_and_evaluated_from_another_folder(capsys, monkeypatch):
    Path("text.txt").write_text("All the world's a stage. " * 400)
    assert (
        command(
            capsys,
            "tokenize",
            "text.txt",
            "--output_dir",
            "data",
            "--tokenizer",
            "bytes",
            "--eval-fraction",
            0.1,
        )[0]
        == 0
    )
    assert command(capsys, "train", text_config_file("run", datasets="data"))[0] == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    described = json.loads(command(capsys, "inspect", "../run", "--json")[1])
    assert (described["step"], described["parameters"], described["version"]) == (3, 21504, 3)
    result = json.loads(
        command(capsys, "eval", "../run/checkpoint-00000003", "--json", "eval_batch_size=5")[1]
    )
    assert result["task"] == "loss" and 900 < result["tokens"] < 1100 and result["loss"] < 5.5


def test_version_is_the_packages(capsys):
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert command(capsys, "--version")[:2] == (0, f"gpt-mesh {version}\n")
