"""Held-out losses compare only on the same tokens, and a run knows which those were."""

import os
import shutil
from pathlib import Path

import pytest
from support import command, metrics_of, small, text_config

from gpt_mesh import Estimator


@pytest.fixture
def run():
    Path("project").mkdir()
    os.chdir("project")
    Path("train.txt").write_text("abcdefgh" * 100)
    Path("held.txt").write_text("abcdefgh" * 10)
    data = {"datasets": "train.txt", "eval_datasets": "held.txt"}
    return Estimator(small(**data, model_path="runs/a", train_steps=8, steps_per_eval=2)).train()


def test_eval_from_elsewhere_reads_the_runs_own_data_also_after_a_move_and_says_if_it_changed(run, capsys):
    own = metrics_of("runs/a")[-1]["eval_loss"]
    os.chdir("..")
    for name in "train.txt", "held.txt":
        Path(name).write_text("something else entirely " * 9)
    assert Estimator.load("project/runs/a").evaluate()["loss"] == pytest.approx(own)
    shutil.move("project", "moved")
    status, out, err = command(capsys, "eval", "moved/runs/a")
    assert status == 0 and f"{own:.4f}" in out and "changed" not in err
    Path("moved/held.txt").write_text("hgfedcba" * 10)
    for model in "moved/runs/a", "moved/runs/a/checkpoint-00000008":
        assert command(capsys, "eval", model)[2].count("The held-out data has changed") == 1


def test_held_out_data_replaced_under_its_name_starts_the_search_again(run, capsys):
    Path("held.txt").write_text("stuvwxyz" * 10)
    Estimator(run.config.replace(train_steps=10, early_stopping=1)).train()
    assert "step 8 is no longer kept as the best" in capsys.readouterr().err
    losses = [line["eval_loss"] for line in metrics_of("runs/a") if "eval_loss" in line]
    assert losses[-1] > losses[-2]
    assert Estimator.load("runs/a", best=True).evaluate()["loss"] == pytest.approx(losses[-1])

    Estimator(run.config.replace(train_steps=99, early_stopping=1)).train()
    assert "Stopped early" in capsys.readouterr().err
    stopped = len(metrics_of("runs/a"))
    Path("held.txt").write_text("cdefghab" * 10)
    Estimator(run.config.replace(train_steps=stopped + 2, early_stopping=1)).train()
    assert len(metrics_of("runs/a")) == stopped + 2


def test_the_same_weights_have_the_same_held_out_loss_at_any_batch():
    for rows in 2, 16:
        Estimator(text_config(f"run{rows}", train_batch_size=rows, train_steps=1, lr=0)).train()
    assert metrics_of("run2", "eval_loss") == metrics_of("run16", "eval_loss")
