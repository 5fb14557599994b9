import dataclasses
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import command, small, text_config_file

from gpt_mesh import Config
from gpt_mesh.checking import timing
from gpt_mesh.checking.trial import Trial
from gpt_mesh.errors import RunError
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.loaded import Model
from gpt_mesh.planning import launch
from gpt_mesh.planning.hardware import found_hardware, named_hardware
from gpt_mesh.planning.plan import make_plan

SSH = "gcloud compute tpus tpu-vm ssh"


def plan(capsys, *arguments):
    status, out, err = command(capsys, "plan", *arguments, "--json")
    assert status == 0, err
    return json.loads(out), err


@pytest.fixture
def never_measures(monkeypatch):
    monkeypatch.setattr(timing, "measure", lambda *_: pytest.fail("It measured."))


def test_llmcs_recipe_gets_its_published_size_and_a_time_at_the_stated_utilization(capsys, never_measures):
    result, err = plan(capsys, "gpt2_small_fineweb", "--hardware", "8xh100", "--price", "2.5")
    assert result["tokens"] == pytest.approx(10e9, rel=1e-3)
    # PaLM's count: 6 for each parameter, and 12 x layers x width x context for attention.
    assert result["flops"] == pytest.approx(10e9 * (6 * 124e6 + 12 * 12 * 768 * 1024), rel=0.01)
    assert result["timing"] == "estimated" and 0.2 < result["utilization"] < 0.6
    stepping = result["flops"] / (result["utilization"] * 8 * 989e12) / 3600
    assert stepping < result["hours"] < 1.15 * stepping
    assert result["cost"] == pytest.approx(8 * 2.5 * result["hours"])
    assert result["epochs"] is None and "data/fineweb" in err


def test_the_measurement_adds_up_a_run_and_writes_nothing(one_device, capsys, monkeypatch):
    """The real work is done, on a clock that only it advances."""
    clock = SimpleNamespace(now=0.0)
    for module in "gpt_mesh.checking.timing", "gpt_mesh.cli.plan":
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(perf_counter=lambda: clock.now))

    def charge(owner, name, first, seconds):
        method, once = getattr(owner, name), [first]

        def charged(*arguments):
            result = method(*arguments)
            clock.now += seconds(result) + (once.pop() if once else 0)
            return result

        monkeypatch.setattr(owner, name, charged)

    charge(Trial, "train", 100, lambda lines: 0.5 * len(lines))
    charge(Scorer, "losses", 20, lambda scores: 0.25 * len(scores[0]["ids"]))
    monkeypatch.setattr("gpt_mesh.planning.forecast._DISK_BYTES_PER_SECOND", 1e9)
    charge(Model, "sample", 3, lambda samples: 0.125 * len(samples[0]["ids"]))
    np.arange(16 * 50 + 1, dtype="<u2").clip(max=255).tofile("train.bin")
    np.arange(16 * 6 + 1, dtype="<u2").tofile("held.bin")
    data = {"datasets": "train.bin", "eval_datasets": "held.bin"}
    config = text_config_file("run", **data, train_steps=1000, steps_per_eval=300, steps_per_sample=500)
    before = set(Path().rglob("*"))
    result, _ = plan(capsys, config)
    parts = result["seconds_by_part"]
    assert (result["timing"], result["seconds_per_step"], result["epochs"]) == ("measured", 0.5, 80)
    # Evaluations at 300, 600, 900 and 1,000, of the six sequences that there are; samples at 500 and 1,000.
    assert [parts[key] for key in ("start", "steps", "evaluations", "samples")] == [
        123,
        500,
        4 * 6 * 0.25,
        64,
    ]
    assert result["hours"] * 3600 == pytest.approx(693, abs=0.1)
    assert set(Path().rglob("*")) == before
    written = sum(
        path.stat().st_size for path in Path(one_device.run().config.model_path).glob("*/tensors.data-*")
    )
    assert parts["checkpoints"] * 1e9 == pytest.approx(4 * written)


def test_of_a_step_that_takes_an_hour_only_seconds_are_timed():
    laptop = found_hardware("CPU", 1, None, "laptop", "float32", 2, None)
    whole = make_plan(Config.load("gpt2_small", n_layer=1, train_batch_tokens=1 << 22), laptop)
    short = timing.shortened(whole)
    assert whole.estimate.seconds > 3600 and short.estimate.seconds < 6
    assert short.config.batch_size == short.batching.size and short.estimate.weights == whole.estimate.weights


def test_a_shortened_step_runs_on_a_mesh_and_stands_for_the_whole_batch(capsys, monkeypatch):
    rows = []

    def seconds_per_step(trial, _):
        rows.append(trial.config.batch_size)
        return trial.config.batch_size

    monkeypatch.setattr(timing._TimedTrial, "seconds_per_step", seconds_per_step)
    monkeypatch.setattr(timing, "_LONGEST_STEP", 0.02)
    mesh = "device_count=2", "layout=batch:x", "mesh_shape=x:2", "tokens_per_mb_per_replica=64"
    result, _ = plan(capsys, text_config_file("run", train_batch_size=1 << 16, eval_steps=0), *mesh)
    assert rows[0] < 1000 and result["seconds_per_step"] == pytest.approx(1 << 16, rel=0.1)


def test_nothing_is_measured_if_told_so_or_if_the_model_does_not_fit(capsys, monkeypatch, never_measures):
    config = text_config_file("run")
    status, out, _ = command(capsys, "plan", config, "--no-measure")
    assert status == 0 and "estimated" in out and "of the peak, assumed" in out
    monkeypatch.setattr("gpt_mesh.host.runtime.host_memory", lambda: 1000)
    result, err = plan(capsys, config, "--price", "1")
    assert (result["hours"], result["cost"], result["tokens"]) == (None, None, 3 * 4 * 16)
    assert "does not fit, so it is not timed" in err


def test_a_measurement_that_fails_leaves_the_estimate_and_says_so(capsys, monkeypatch):
    def fail(*_):
        raise RunError("A device ran out of memory.")

    monkeypatch.setattr(timing, "measure", fail)
    result, err = plan(capsys, text_config_file("run"))
    assert result["timing"] == "estimated" and "out of memory" in err


@pytest.mark.parametrize("price", ["-1", "nan", "2,5", "cheap"])
def test_a_bad_price_is_named(capsys, price):
    status, _, err = command(capsys, "plan", "tiny", "--price", price)
    assert status == 2 and "--price" in err and "such as 2.5" in err


@pytest.mark.parametrize(
    ("hardware", "settings", "expected"),
    [
        ("8xh100", {}, "gpt-mesh train c"),
        ("32xh100", {}, "srun --nodes 4 --ntasks-per-node 1 --gpus-per-node 8 gpt-mesh train c"),
        ("12xa100", {}, "srun --nodes 2 --ntasks-per-node 1 --gpus-per-node 6 gpt-mesh train c"),
        ("2xt4", {"device": "cpu", "device_count": 4}, "gpt-mesh train c device=auto device_count=2"),
        ("v3-8", {}, "gpt-mesh train c"),
        ("v4-16", {}, f"{SSH} \"$TPU_NAME\" --worker=all --command 'gpt-mesh train c'"),
        ("v5e-256", {"tpu": "mine"}, f"{SSH} mine --worker=all --command 'gpt-mesh train c'"),
    ],
)
def test_the_command_suits_the_hardware(hardware, settings, expected):
    mesh = dataclasses.replace(small().mesh, **settings)
    assert launch.command(["c"], mesh, named_hardware(hardware)) == expected


def test_a_shell_reads_the_command_as_it_was_typed(capsys):
    typed = [str(text_config_file("run")), "model_path=my runs/it's; $HOME", 'attention_types=["global"]']
    result, _ = plan(capsys, *typed, "--hardware", "t4")
    assert shlex.split(result["command"]) == ["gpt-mesh", "train", *typed]
