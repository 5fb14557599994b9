import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import (
    DROPOUT,
    TWO_BY_TWO,
    assert_same_bits,
    assert_same_run,
    command,
    metrics_of,
    random_ids,
    random_input_fn,
    small,
    text_config,
    trained,
)

from gpt_mesh import Config, Estimator, Hook, InputError
from gpt_mesh.documents.inputs import find_inputs
from gpt_mesh.documents.reading import Tally
from gpt_mesh.training.trainer import Trainer


@pytest.mark.parametrize(
    "precision", ["float32", "bfloat16", pytest.param("float16", marks=pytest.mark.long)]
)
def test_ten_steps_a_stop_and_ten_more_give_the_bits_of_twenty(precision):
    settings = {**DROPOUT, "train_steps": 20, "lr_decay": "cosine", "warmup_steps": 5, "precision": precision}
    Estimator(text_config("stopped", **settings)).train(max_steps=10)
    resumed = Estimator(text_config("stopped", **settings)).train()
    assert_same_bits(resumed, Estimator(text_config("unbroken", **settings)).train())
    assert list(metrics_of(resumed, "step")) == list(range(1, 21))
    assert list(metrics_of(resumed, "tokens")) == [64 * step for step in range(1, 21)]


def test_resume_on_another_mesh_continues_the_curve():
    config = small(**DROPOUT, train_steps=6, opt_name="adafactor")
    Estimator(config.replace(**TWO_BY_TWO, shard_state="optimizer")).train(random_input_fn, max_steps=3)
    assert_same_run(
        Estimator(config).train(random_input_fn), trained(**DROPOUT, train_steps=6, opt_name="adafactor")
    )


def test_resume_with_another_batch_size_skips_and_repeats_no_sequence(monkeypatch, capsys):
    seen, queue = [], Trainer.queue
    monkeypatch.setattr(
        Trainer, "queue", lambda self, call: seen.extend(call.batch["ids"]) or queue(self, call)
    )
    config = small()
    Estimator(config).train(random_input_fn, max_steps=2)
    Estimator(config.replace(train_batch_size=6)).train(random_input_fn, max_steps=4)
    np.testing.assert_array_equal(seen, random_ids(512, 17)[:20])
    assert "train_batch_size 4 -> 6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 3}, "n_layer is 1, and this config's 3.*model_path"),
        ({"n_ctx": 8}, "n_ctx 16, and this config 8"),
        ({"opt_name": "adafactor"}, "another optimizer.*init_from"),
    ],
)
def test_resume_with_another_model_names_the_key_and_both_values(one_device, change, message):
    config = one_device.copy("run")
    with pytest.raises(InputError, match=message):
        Estimator(config.replace(**change)).train(random_input_fn, max_steps=9)
    assert len(metrics_of(config.model_path)) == 3


def test_a_run_opened_with_a_shorter_context_does_not_resume_with_it(one_device):
    one_device.copy("run")
    with pytest.raises(InputError, match="n_ctx 16, and this config 8"):
        Estimator.load("run", n_ctx=8).train(random_input_fn, max_steps=9)


def test_other_data_is_refused_in_the_default_folder_and_announced_in_a_named_one(capsys):
    for name in "ab":
        Path(f"{name}.txt").write_text(f"{name} is a letter. " * 500)
    config = Config({**text_config("", datasets="a.txt").given, "model_path": None}, "mine")
    Estimator(config).train()
    with pytest.raises(InputError, match=r"runs/mine: holds a run on other data.*model_path"):
        Estimator(config.replace(datasets="b.txt")).train(max_steps=4)
    Estimator(config.replace(datasets="b.txt", model_path="runs/mine")).train(max_steps=4)
    assert "The training data is not what runs/mine was trained on" in capsys.readouterr().err


def test_steps_that_were_never_saved_are_logged_once():
    class Crash(Hook):
        def after_step(self, metrics):
            if metrics["step"] == 5:
                raise ZeroDivisionError

    estimator = Estimator(small(**DROPOUT, train_steps=6, steps_per_checkpoint=3))
    with pytest.raises(ZeroDivisionError):
        estimator.train(random_input_fn, hooks=[Crash()])
    with Path(estimator.config.model_path, "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "lo')
    assert_same_bits(estimator.train(random_input_fn), trained(**DROPOUT, train_steps=6))


def test_a_run_records_its_settings_versions_and_data():
    Estimator(text_config("run")).train()
    record = json.loads(Path("run/run.json").read_text())
    assert record["config"]["n_layer"] == 1 and record["config"]["beta2"] == 0.95
    assert record["versions"]["tensorflow"].startswith("2.") and record["data_fingerprint"]


def test_a_run_lives_in_a_bucket_as_in_a_folder():
    bucket = "ram://bucket/run"
    Estimator(text_config(bucket, **DROPOUT, train_steps=4)).train(max_steps=2)
    Estimator(text_config(bucket, **DROPOUT, train_steps=4)).train()
    assert_same_bits(
        Estimator.load(bucket), Estimator(text_config("local", **DROPOUT, train_steps=4)).train()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [({"lr": 0.1}, "lr 0.01 -> 0.1"), ({"seed": 1}, "seed 0 -> 1"), ({"res_dropout": 0.5}, "res_dropout")],
)
def test_a_finished_run_refuses_a_setting_that_would_have_changed_it(one_device, capsys, change, message):
    config = one_device.copy("run")
    with pytest.raises(InputError, match=f"is finished at step 3.*{message}.*model_path"):
        Estimator(config.replace(**change)).train(random_input_fn)
    Estimator(config.replace(keep_checkpoints=9, max_hours=1, device_count=2)).train(random_input_fn)
    assert "at step 3 already" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["tokenizer", "init_from"])
def test_resume_refuses_a_key_that_acts_only_at_the_start(one_device, capsys, key):
    Path("mine.json").write_text(json.dumps(one_device.copy("run").given))
    Path("text.txt").write_text("To be or not to be. " * 20)
    assert (
        command(capsys, "train-tokenizer", "text.txt", "--vocab-size", 260, "--output-dir", "other")[0] == 0
    )
    status, _, err = command(
        capsys, "train", "mine.json", f"{key}=other", "train_steps=9", "datasets=text.txt"
    )
    assert status == 2 and err.startswith(f"error: {key}: run holds a run") and "model_path" in err


def test_a_corpus_around_the_runs_folder_stays_the_same_corpus(capsys):
    Path("text.txt").write_text("To be or not to be. " * 100)
    config = text_config("runs/a", datasets=".", eval_steps=0)
    Estimator(config).train().export("exported")
    for name in ".", "*", "**/*.*":
        assert [os.path.basename(one.path) for one in find_inputs([name], Tally())] == ["text.txt"]
    assert find_inputs(["runs/a/metrics.jsonl"], Tally())
    capsys.readouterr()
    Estimator(config).train()
    assert "at step 3 already" in capsys.readouterr().err
    for name in "inspect", "eval":
        assert "runs: is a folder of runs. Give one of them: runs/a." in command(capsys, name, "runs")[2]
    Path("text.txt").write_text("That is the question. " * 100)
    with pytest.raises(InputError, match=r"is finished at step 3.*other datasets"):
        Estimator(config).train()
