"""Runs with preferences, rewards and a teacher: on any mesh, through faults, and from the command line."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from arithmetic import REWARD, chats, config, pairs, save_base, vowels
from children import reaped
from hosts import finish, private_network
from mesh.draws import draw_tuning
from support import assert_same_bits, assert_same_run, command, metrics_of, process, small

from gpt_mesh import Estimator, InputError, register_reward
from gpt_mesh.step.graph import TrainingGraph

PLUGIN = """
from gpt_mesh import register_reward

@register_reward("vowels")
def vowels(completions):
    texts = (one if isinstance(one, str) else one[0]["content"] for one in completions)
    return [sum(letter in "aeiouAEIOU" for letter in text) for text in texts]
"""


@pytest.fixture(autouse=True)
def rewards():
    register_reward("vowels")(vowels)
    Path("vowels.py").write_text(PLUGIN)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPT_MESH_DRAWS", 4))))
def test_any_placement_gives_the_numbers_and_the_rollouts_of_one_device(
    seed, as_gpus, small_tiles, record_property
):
    numbers, placement = draw_tuning(seed)
    one = Estimator(small(**numbers)).train()
    if seed % 4 == 1:
        as_gpus()
    if seed % 4 in (0, 3):
        small_tiles()
    device = os.environ.get("GPT_MESH_DEVICE", "xla-cpu" if seed % 4 == 2 else "cpu")
    run = Estimator(small(**numbers | placement, device=device)).train()
    for ours, plain in zip(metrics_of(run), metrics_of(one), strict=True):
        assert ours.pop("sampler_gap", 0) < 1e-4
        for key in ours.keys() - {"tokens_per_second", "data_wait_seconds", "grad_norm", "reward_accuracy"}:
            assert ours[key] == pytest.approx(plain[key], rel=1e-4, abs=1e-5), key
    record_property("errors", assert_same_run(run, one, keys=["grad_norm"]))


def test_replies_without_an_advantage_cost_no_pass(monkeypatch):
    save_base()
    register_reward("same")(lambda prompts: [1] * len(prompts))
    totals = TrainingGraph.totals
    monkeypatch.setattr(TrainingGraph, "totals", lambda *given: totals(*given) + np.nan)
    run = Estimator(config(pairs(), **REWARD | {"reward": "same"}, train_steps=2)).train()
    assert [(line["loss"], line["reward"]) for line in metrics_of(run)] == [(0, 1)] * 2
    assert np.isnan(Estimator(config(pairs(), "other", **REWARD, train_steps=1)).train().loop.metrics["loss"])


def test_under_lora_the_reference_is_the_start_and_has_only_its_adapters():
    save_base()
    Estimator(config(chats(), "tuned", lora_rank=2, lr=0.03)).train()
    for start, own in {"base": set(), "tuned": {"lora_a", "lora_b"}}.items():
        keys = {"init_from": start, "lora_rank": 2, "train_steps": 3}
        lean = Estimator(config(pairs(), f"lean-{start}", **keys)).train(max_steps=1)
        assert {name.rpartition("/")[2] for name in lean.model.companion[1]} == own
        lean = Estimator(config(pairs(), f"lean-{start}", **keys)).train()
        whole = Estimator(config(pairs(), f"whole-{start}", **keys, reference=start)).train()
        assert metrics_of(lean, "loss")[0] == pytest.approx(np.log(2))
        assert metrics_of(lean, "loss") == pytest.approx(metrics_of(whole, "loss"), abs=1e-5)
    result = Estimator.load("lean-tuned").evaluate(data="data.jsonl")
    assert (
        result == pytest.approx(whole.evaluate(data="data.jsonl"), abs=1e-4)
        and result["reward_accuracy"] > 0.5
    )
    shutil.move("tuned", "moved")
    assert Estimator.load("lean-tuned").predict("a", max_new_tokens=1)
    with pytest.raises(InputError, match="Say where that model is with reference=MODEL"):
        Estimator.load("lean-tuned").evaluate(data="data.jsonl")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda count: 1 / 0, "ZeroDivisionError"),
        (lambda count: [1], "returned 1 rewards for 4 completions"),
        (lambda count: [np.nan] * count, "returned nan"),
    ],
)
def test_a_reward_that_fails_saves_the_run_and_names_the_record(fault, message):
    save_base()

    @register_reward("faulty")
    def faulty(completions, chosen):
        return fault(len(chosen)) if " 40" in chosen else vowels(completions)

    with pytest.raises(InputError, match=rf"data.jsonl, line 6: .*{message}.* Step 1 is saved"):
        Estimator(config(pairs(), **REWARD | {"reward": "faulty"})).train()
    assert Estimator.load("run").inputs.progress.step == len(metrics_of("run")) == 1


def test_finetune_needs_no_key_but_the_reward_and_plan_and_eval_know_each_objective(capsys):
    save_base()
    save_base("teacher", 1)
    config(pairs(40))
    Path("data.jsonl").rename("pairs.jsonl")
    config(chats(40))
    short = ["train_steps=2", "--plugin", "vowels.py"]
    for name, (words, figure) in {
        "preference": (["pairs.jsonl"], "held-out reward_accuracy"),
        "reward": (["data.jsonl", "reward=vowels,number"], "held-out reward"),
        "distill": (["data.jsonl", "teacher=teacher"], "held-out loss"),
    }.items():
        status, out, notes = command(capsys, "finetune", "base", *words, *short, f"model_path={name}")
        assert status == 0 and figure in out and f"by the objective {name}" in notes, notes
        status, out, _ = command(capsys, "eval", name, "--best", "--json", *short[1:])
        losses = [line["eval_loss"] for line in metrics_of(name) if "eval_loss" in line]
        assert json.loads(out)["loss"] == pytest.approx(min(losses), abs=1e-4)
        status, out, _ = command(
            capsys, "plan", "finetune", "base", *words, *short, "--hardware", "t4", "--json"
        )
        plan = json.loads(out)
        assert (plan["bytes_weights"] > 4 * plan["parameters"]) == (name != "reward") and plan["fits"]
    shown = json.loads(Path("reward/rollouts/00000002.json").read_text())["rollouts"]
    assert shown[0].keys() == {"prompt", "reply", "answer", "reward"}
    status, out, _ = command(
        capsys, "eval", "base", "--task", "reward", "--data", "data.jsonl", "--limit", 3, "--json"
    )
    replies = Estimator.load("base").predict(
        [one["messages"][:1] for one in chats(3)], temperature=0, max_new_tokens=8
    )
    for ours, alone in zip(json.loads(out)["rollouts"], replies, strict=True):
        assert ours["reply"].startswith(alone["text"].rstrip("\ufffd"))


def test_kills_change_no_bit_of_a_run_with_rollouts():
    save_base()
    keys = {**REWARD, "kl_weight": 0.1, "steps_per_checkpoint": 2, "train_steps": 10**6, "shuffle": True}
    Path("run.json").write_text(json.dumps(config(pairs(), **keys).given))
    log, rng = Path("run/metrics.jsonl"), random.Random(0)
    for _ in range(int(os.environ.get("GPT_MESH_KILLS", 1))):
        steps = len(log.read_bytes().splitlines()) if log.exists() else 0
        with reaped(process("train", "run.json", "--plugin", "vowels.py")) as running:
            while (
                not list(Path("run").glob("*/checkpoint.json")) or len(log.read_bytes().splitlines()) <= steps
            ):
                assert running.poll() is None, running.stderr.read()
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.2))
            running.kill()
    last = len(log.read_bytes().splitlines()) + 3
    resumed = Estimator(config(pairs(), **keys)).train(max_steps=last)
    assert_same_bits(resumed, Estimator(config(pairs(), "unbroken", **keys)).train(max_steps=last))


def test_two_hosts_draw_and_reward_as_one_device_does():
    save_base()
    keys = {**REWARD, "train_steps": 2, "shard_state": "all"}
    Path("run.json").write_text(json.dumps(config(pairs(), **keys, layout="batch:x", device="xla-cpu").given))
    with private_network() as network:
        finish(network.start_two("train", "run.json", "--plugin", "vowels.py"))
    one = Estimator(config(pairs(), "one", **keys)).train()
    for key in "reward", "reply_tokens", "grad_norm":
        assert metrics_of("run", key) == pytest.approx(metrics_of(one, key), rel=1e-4)
