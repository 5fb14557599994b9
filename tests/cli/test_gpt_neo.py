import io
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SMALL, command, metrics_of

from gpt_mesh.cli import gpt_neo
from gpt_mesh.mesh.shim import tf

TEXT = "To be, or not to be, that is the question. "
# GPT-3 XL as gpt-neo's notebook sets it up, which hung on a machine with one device.
COLAB = {
    "n_head": 16,
    "n_vocab": 50260,
    "n_embd": 2048,
    "n_ctx": 2048,
    "n_layer": 24,
    "attention_types": [[["global", "local"], 12]],
    "train_batch_size": 1,
    "mesh_shape": "x:4,y:2",
    "layout": "intermediate_expanded:x,heads:x,vocab:x,memory_length:y,embd:y",
    "datasets": [["name", 21, "documents_random", 1.0]],
    "recompute_grad": True,
    "tokens_per_mb_per_replica": 2048,
    "precision": "bfloat16",
}


@pytest.fixture(autouse=True)
def working_folder(capsys):
    """As a user of gpt-neo has it."""
    Path("plays.txt").write_text(TEXT * 100)
    command(
        capsys,
        "tokenize",
        "plays.txt",
        "--tokenizer",
        "bytes",
        "--eval-fraction",
        0.1,
        "--output-dir",
        "data",
    )
    Path("configs/dataset_configs").mkdir(parents=True)
    dataset = {"path": "data/*train*.tfrecords", "eval_path": "plays.tfrecords", "tokenizer_path": "data"}
    with tf.io.TFRecordWriter("plays.tfrecords") as writer:
        example = tf.train.Example()
        example.features.feature["text"].int64_list.value.extend((TEXT * 4).encode())
        writer.write(example.SerializeToString())
    Path("configs/dataset_configs/name.json").write_text(json.dumps(dataset))
    shape = {key: value for key, value in SMALL.items() if key not in ("architecture", "tokenizer")}
    run = {"datasets": COLAB["datasets"], "model_path": "run", "eval_steps": 0, "predict_steps": 0}
    Path("configs/mine.json").write_text(json.dumps(shape | run))


def main(capsys, *arguments):
    capsys.readouterr()
    return gpt_neo.main(["--model", "mine", *map(str, arguments)]), *capsys.readouterr()


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_training_predicts_and_evaluates_at_each_checkpoint_and_the_flags_use_what_it_saved(capsys):
    Path("prompt.txt").write_text("To be")
    Path("words.jsonl").write_text('{"text": "to be or not"}\n')
    rhythm = ["predict_steps=1", "predict_batch_size=2", "eval_steps=1", 'eval_tasks=["lambada:words.jsonl"]']
    assert (
        main(capsys, "--steps_per_checkpoint", 2, "--prompt", "prompt.txt", "--sacred_id", 7, *rhythm)[0] == 0
    )
    assert sorted(map(str, Path().glob("predictions_*"))) == ["predictions_7_2.txt", "predictions_7_3.txt"]
    assert re.findall("=+ SAMPLE (.) =+\n(.....)", Path("predictions_7_3.txt").read_text()) == [
        ("0", "To be"),
        ("1", "To be"),
    ]
    lines = lines_of("eval_7.jsonl")
    assert [(line["task"], line["current_step"]) for line in lines] == [
        (task, step) for step in (2, 3) for task in ("validation", "lambada")
    ]
    loss = metrics_of("run")[-1]["eval_loss"]
    assert lines[2]["perplexity"] == pytest.approx(math.exp(loss))
    assert lines[2]["bits per byte"] == pytest.approx(loss / math.log(2))  # Here each token is a byte.
    assert lines[3]["lambada_acc"] == 0 and lines[3]["lambada_log_ppl"] > 4

    assert main(capsys, "--eval", "eval_steps=1")[0] == 0
    assert lines_of("eval_nosacred.jsonl") == [lines[2]]

    bare = ["remove_partial_sequences=true", "predict_max_steps=3"]
    assert main(capsys, "--predict", "--prompt", "prompt.txt", "--entmax-sampling", *bare)[0] == 0
    (sample,) = re.findall("=\n(.*)\n=", Path("predictions_nosacred_3.txt").read_text(), re.DOTALL)
    assert len(sample) <= 3

    assert main(capsys, "--export")[0] == 0
    (folder,) = Path("export").iterdir()
    assert tf.saved_model.contains_saved_model(str(folder))

    status, _, errors = main(capsys)
    assert status == 0 and "at step 3 already" in errors


def test_new_asks_and_removes_only_what_runs_wrote(capsys, monkeypatch):
    main(capsys, "profile_steps=2")
    theirs = [
        "model.ckpt-9.index",
        "model.ckpt-9.data-00000-of-00001",
        "checkpoint",
        "eval/events.out.tfevents.1",
    ]
    mine = ["notes.txt", "config.json", "eval/table.csv", "model.ckpt-9.index.bak"]
    Path("run/eval").mkdir()
    for name in theirs + mine:
        Path("run", name).write_text("x")
    before = sorted(Path("run").rglob("*"))
    for answer, more in ("n\n", []), ("", []), ("y\n", ["datasets=missing"]), ("y\n", ["init_from=run"]):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        assert main(capsys, "--new", *more)[0] == 2 and sorted(Path("run").rglob("*")) == before
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert main(capsys, "--new", "train_steps=0")[0] == 0
    assert {str(path.relative_to("run")) for path in Path("run").rglob("*")} == {*mine, "eval", ".lock"}


def test_new_leaves_the_logs_of_another_program(capsys, monkeypatch):
    Path("run").mkdir()
    names = ["checkpoint", "events.out.tfevents.1", "metrics.jsonl", "run.json"]
    for name in names:
        Path("run", name).write_text("{}")
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert main(capsys, "--new", "train_steps=0")[0] == 0 and sorted(os.listdir("run")) == names


def test_check_dataset_prints_an_example_and_trains_nothing(capsys):
    status, printed, _ = main(capsys, "--check_dataset")
    example = printed.splitlines()[0]
    assert status == 0 and len(example) == 17 and example in TEXT * 2 and not Path("run").exists()


@pytest.mark.parametrize("flag", ["--auto_layout", "--auto_layout_and_mesh_shape"])
def test_the_layout_flags_print_settings_for_the_configs_devices(capsys, flag):
    status, printed, _ = main(capsys, flag, "mesh_shape=all:4", "train_batch_size=64")
    found = json.loads(f"{{{printed}}}")
    assert status == 0 and math.prod(map(int, re.findall(r":(\d+)", found["mesh_shape"]))) == 4
    assert (found["mesh_shape"] == "all:4") == (flag == "--auto_layout")
    assert found["layout"] and not Path("run").exists()


def test_gpu_ids_choose_among_the_visible_gpus_and_never_fall_back_to_the_cpu(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: [])
    status, _, errors = main(capsys, "--gpu_ids", "device:GPU:2", "device:GPU:0", "train_steps=1")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "6,4" and status == 2 and "gpu" in errors.lower()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--predict"], "run holds no checkpoint"),
        (["--predict", "--prompt", "absent.txt"], "absent.txt"),
        (["--prompt", "plays.txt"], "Add --predict"),
        (["--new", "--eval"], "not allowed with"),
        (["--gpu_ids", "first"], "device:GPU:0"),
        (["--gpu_ids", "0", "--tpu", "local"], "Give one"),
        (["--sacred_id", "../up"], "--sacred_id"),
        (["--steps_per_checkpoint", "-1"], "at least 0"),
    ],
)
def test_a_mistake_is_named(capsys, arguments, message):
    status, _, errors = main(capsys, *arguments)
    assert status == 2 and message in errors


def test_the_config_that_hung_on_colab_says_what_to_change_and_trains_when_shrunk(capsys, monkeypatch):
    Path("configs/mine.json").write_text(json.dumps(COLAB | {"model_path": "run", "train_steps": 2}))
    monkeypatch.setattr("gpt_mesh.host.runtime.host_memory", lambda: 12 << 30)
    status, _, errors = main(capsys)
    assert status == 2 and "It would fit with: " in errors
    shrunk = ["n_layer=2", 'attention_types=["global","local"]', "n_embd=32", "n_head=4", "n_ctx=16"]
    status, _, errors = main(capsys, *shrunk, "precision=float32", "overfit_batch=true")
    assert status == 0 and "refitted" in errors
    first, second = metrics_of("run", "loss")
    assert first == pytest.approx(math.log(50260), abs=0.1) and second < first


def test_the_script_answers_help_without_tensorflow():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "main.py", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--sacred_id" in result.stdout and "tensorflow" not in result.stderr
