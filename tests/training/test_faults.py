"""Each fault is really injected."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from children import DEADLINE_SECONDS, reaped, usual_signals
from hosts import finish, private_network
from support import (
    DROPOUT,
    assert_same_bits,
    command,
    metrics_of,
    process,
    random_input_fn,
    small,
    text_config,
    text_config_file,
    trained,
    weights_of,
)

from gpt_mesh import Estimator, Hook, InputError, files
from gpt_mesh.cli import main
from gpt_mesh.errors import RunError
from gpt_mesh.host import runtime
from gpt_mesh.training import lock, signals
from gpt_mesh.training.trainer import Trainer

SHARDED = {
    **DROPOUT,
    "mesh_shape": "x:2",
    "layout": "batch:x",
    "shard_state": "all",
    "eval_steps": 0,
}
KILLS = int(os.environ.get("GPT_MESH_KILLS", 2))


@pytest.fixture(autouse=True)
def signals_as_in_a_terminal():
    with usual_signals():
        yield


def steps_logged(folder):
    log = Path(folder, "metrics.jsonl")
    return log.read_text().count("\n") if log.exists() else 0


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def names_in(folder):
    return sorted(
        path.name.removeprefix("checkpoint-").lstrip("0") for path in Path(folder).glob("checkpoint-*")
    )


def wait_for_a_new_step(folder, running):
    before, deadline = steps_logged(folder), time.monotonic() + DEADLINE_SECONDS
    while steps_logged(folder) <= before:
        assert running.poll() is None, running.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("device", ["cpu", "xla-cpu"])
def test_kills_hang_ups_and_damage_at_random_moments_change_no_bit(device):
    # A save after every second step, so that most kills land in one.
    settings, rng = (
        {**SHARDED, "device": device, "device_count": 2, "steps_per_checkpoint": 2, "train_steps": 10**6},
        random.Random(0),
    )
    config = text_config_file("killed", **settings | {"steps_per_eval": 3, "eval_steps": 1})
    faults = [signal.SIGKILL] * KILLS + [signal.SIGHUP, signal.SIGINT] * (KILLS // 2)
    for number in faults[:3] if KILLS == 2 else rng.sample(faults, len(faults)):
        with reaped(process("train", config)) as running:
            wait_for_a_new_step("killed", running)
            # The reader goes first, as `tee` or a terminal does.
            running.stdout.close()
            running.stderr.close()
            time.sleep(rng.uniform(0, 0.5))
            running.send_signal(number)
            assert running.wait() == (-number if number == signal.SIGKILL else 1)
        if number == signal.SIGKILL:
            continue
        last = Path(f"killed/checkpoint-{steps_logged('killed'):08d}")
        assert (last / "checkpoint.json").exists()
        if steps_logged("killed") > 2:
            flip_a_bit(next(last.glob("tensors.data-*")))
    last = steps_logged("killed") + 3
    resumed = Estimator(text_config("killed", **settings)).train(max_steps=last)
    unbroken = Estimator(text_config("unbroken", **settings | {"steps_per_checkpoint": 0})).train(
        max_steps=last
    )
    assert_same_bits(resumed, unbroken)


@pytest.mark.parametrize("device", ["xla-cpu", pytest.param("cpu", marks=pytest.mark.long)])
def test_a_killed_host_ends_the_other_and_a_signal_stops_both_at_one_saved_step(device):
    settings, rng = (
        {**SHARDED, "device": device, "steps_per_checkpoint": 2, "train_steps": 10**6},
        random.Random(0),
    )
    config = text_config_file("killed", **settings)
    with private_network() as network:
        for index in range(max(2, KILLS // 3)):
            hosts = network.start_two("train", config)
            wait_for_a_new_step("killed", hosts[0])
            time.sleep(rng.uniform(0, 0.5))
            victim = hosts.pop(1 - index % 2)
            victim.kill()
            victim.communicate()
            ((_, err),) = finish(hosts, status=1)
            assert "Another host stopped answering" in err and "Traceback" not in err
        hosts = network.start_two("train", config)
        wait_for_a_new_step("killed", hosts[0])
        hosts[1].terminate()
        last = int(finish(hosts, status=1)[0][1].split("Step ")[-1].split()[0])
    assert last == steps_logged("killed")
    unbroken = text_config("unbroken", **settings | {"steps_per_checkpoint": 0, "device_count": 2})
    assert_same_bits(Estimator.load("killed"), Estimator(unbroken).train(max_steps=last))


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_finishes_the_step_and_saves(one_device, number, ending):
    class Interrupt(Hook):
        def after_step(self, metrics):
            if metrics["step"] == 3:
                for _ in range(2):  # As `timeout` sends it.
                    os.kill(os.getpid(), number)

    handler = signal.getsignal(number)
    with pytest.raises(ending):
        Estimator(small(train_steps=9, model_path="run")).train(random_input_fn, hooks=[Interrupt()])
    assert signal.getsignal(number) == handler
    assert_same_bits(Estimator.load("run"), one_device.run())


def test_a_second_ctrl_c_from_python_does_not_wait_for_a_save(monkeypatch):
    monkeypatch.setattr(runtime, "_owns_process", False)
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
    with signals.caught() as caught:
        signal.raise_signal(signal.SIGINT)
        assert caught == [signal.SIGINT]
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "test",
    [
        test_a_second_ctrl_c_from_python_does_not_wait_for_a_save,
        pytest.param(test_kills_hang_ups_and_damage_at_random_moments_change_no_bit, marks=pytest.mark.long),
    ],
)
def test_these_tests_pass_in_a_background_job_that_ignores_hang_ups_and_ctrl_c(test):
    pytest_command = [sys.executable, "-m", "pytest", f"{__file__}::{test.__name__}", "--basetemp=inner"]
    ignoring = ["sh", "-c", 'trap "" HUP INT; exec "$@"', "sh"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    finish([subprocess.Popen([*ignoring, *pytest_command, "-p", "no:cacheprovider"], **pipes)])


def poison(monkeypatch, steps):
    queue = Trainer.queue

    def poisoned(self, call):
        if call.done + 1 in steps:
            call.batch["weights"][0, 0] = np.inf
        queue(self, call)

    monkeypatch.setattr(Trainer, "queue", poisoned)


@pytest.mark.parametrize("opt_name", ["adamw", "adafactor", "muon"])
def test_a_step_that_is_not_finite_changes_nothing(monkeypatch, capsys, opt_name):
    def state(run):
        return {name: variable.slices[0].numpy() for name, variable in run.run.state.variables.items()}

    before = state(trained(opt_name=opt_name, train_steps=2))
    poison(monkeypatch, {3})
    run = trained(opt_name=opt_name)
    np.testing.assert_equal(state(run), before)
    assert "Step 3 changed nothing" in capsys.readouterr().err and metrics_of(run)[2]["grad_norm"] is None


def test_a_run_that_stays_not_finite_stops_with_a_diagnosis(monkeypatch):
    poison(monkeypatch, range(4, 99))
    with pytest.raises(RunError, match=r"Step 13.*diverged.*lower lr.*from run/checkpoint-00000002"):
        trained(train_steps=50, steps_per_checkpoint=2, keep_checkpoints=1, model_path="run")
    assert all(np.isfinite(x).all() for x in weights_of(Estimator.load("run")).values())


def test_a_full_disk_gives_a_clear_message_and_loses_nothing_saved(one_device):
    estimator, limits = trained(model_path="run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"checkpoint-00000004: could not be written.*intact"):
            estimator.train(random_input_fn, max_steps=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-00000003"]
    assert_same_bits(estimator.train(random_input_fn, max_steps=4), one_device.run({"train_steps": 4}))


def test_running_out_of_memory_gives_a_clear_message():
    # One variable is larger than any address space.
    config = text_config_file("run", n_embd=8192, n_head=1 << 20, head_size=1 << 20, check_memory=False)
    ((_, err),) = finish([process("train", config)], status=1)
    assert "ran out of memory" in err and "Traceback" not in err


@pytest.mark.parametrize("folder", ["run", "ram://busy/run"])
def test_a_second_run_in_a_busy_folder_is_refused(monkeypatch, folder):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2.0)

    class Intruder(Hook):
        def after_step(self, metrics):
            with pytest.raises(InputError, match="another run is training there"):
                trained(model_path=folder)

    Estimator(small(train_steps=1, model_path=folder)).train(random_input_fn, hooks=[Intruder()])
    assert len(metrics_of(trained(model_path=folder))) == 3


def test_a_killed_runs_lease_on_a_bucket_runs_out(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.2)
    files.make_dirs("ram://dead/run")
    files.write_bytes("ram://dead/run/.lease", b"left behind")
    assert len(metrics_of(trained(model_path="ram://dead/run"))) == 3


def test_another_programs_metrics_are_not_overwritten():
    Path("theirs").mkdir()
    Path("theirs/metrics.jsonl").write_text('{"step": 7}\n')
    with pytest.raises(InputError, match="another program's"):
        trained(model_path="theirs")
    assert json.loads(Path("theirs/metrics.jsonl").read_text()) == {"step": 7}


def test_a_run_goes_on_without_its_screen(monkeypatch):
    config = text_config_file("run", eval_steps=0, steps_per_sample=3)
    reading, writing = os.pipe()
    os.close(reading)
    with (
        open(writing, "w") as out,
        open(os.dup(writing), "w", buffering=1) as err,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        with pytest.raises(SystemExit) as ending:
            main.main(["train", str(config)])
    assert ending.value.code == 0 and names_in("run") == ["3"]


@pytest.mark.parametrize(("only_prints", "done"), [(False, [0, 1]), (True, [])])
def test_only_a_command_that_does_nothing_but_print_stops_with_its_reader(monkeypatch, only_prints, done):
    reading, writing = os.pipe()
    os.close(reading)
    steps = []
    with open(writing, "w") as out, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        status = main.guarded(lambda: [print(n, flush=True) or steps.append(n) for n in (0, 1)], only_prints)
    assert (status, steps) == (0, done)


def test_a_hang_up_never_cuts_a_save_short_and_nohup_is_respected(monkeypatch):
    monkeypatch.setattr(runtime, "_owns_process", False)
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
    heard = []
    usual = signal.signal(signal.SIGHUP, lambda *_: heard.append("too soon"))
    try:
        with signals.caught() as caught:
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGHUP)
        assert caught == [signal.SIGHUP] and not heard
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with signals.caught() as caught:
            signal.raise_signal(signal.SIGHUP)
        assert not caught
    finally:
        signal.signal(signal.SIGHUP, usual)


def test_a_finished_run_whose_last_checkpoint_is_damaged_makes_it_again(one_device, capsys):
    config = one_device.copy("run", steps_per_checkpoint=2)
    flip_a_bit(next(Path("run/checkpoint-00000003").glob("tensors.data-*")))
    status, out, err = command(capsys, "inspect", "run", "--json")
    assert (status, json.loads(out)["step"]) == (0, 2) and "00000003/tensors: is damaged" in err
    status, out, err = command(capsys, "inspect", "run/checkpoint-00000003")
    assert (status, out) == (2, "") and "is damaged" in err
    resumed = Estimator(config).train(random_input_fn)
    assert "Using the checkpoint before it" in capsys.readouterr().err
    assert names_in("run") == ["2", "3", "3.damaged"]
    assert_same_bits(resumed, one_device.run())


@pytest.mark.parametrize("train_steps", [6, pytest.param(100, marks=pytest.mark.long)])
def test_a_diverged_run_keeps_its_last_healthy_checkpoint_and_the_advice_works(one_device, train_steps):
    config = one_device.copy("run").replace(steps_per_checkpoint=2, keep_checkpoints=1)
    with pytest.raises(RunError, match=r"diverged.*lower lr \(it was 1e\+03\).*from run/checkpoint-00000003"):
        Estimator(config.replace(lr=1000, train_steps=train_steps)).train(random_input_fn)
    assert [name for name in names_in("run") if not name.endswith(".diverged")] == ["3"]
    resumed = Estimator(config).train(random_input_fn, max_steps=4)
    assert_same_bits(resumed, one_device.run({"train_steps": 4}))


def test_a_run_that_was_never_healthy_exits_with_1_and_starts_again_beside_its_old_log(capsys):
    config = text_config_file("run", eval_steps=0, steps_per_checkpoint=2, train_steps=4)
    status, _, err = command(capsys, "train", config, "lr=1000")
    assert status == 1 and "has diverged" in err and "starts again" in err
    diverged = Path("run/metrics.jsonl").read_text()
    assert command(capsys, "train", config)[0] == 0 and max(metrics_of("run", "loss")) < 6
    assert Path("run/metrics.jsonl.old").read_text() == diverged


def test_a_run_that_has_lost_its_markers_is_refused_and_left_as_it_is(one_device, capsys):
    config = one_device.copy("run", steps_per_checkpoint=2)
    for marker in Path("run").glob("*/checkpoint.json"):
        marker.unlink()
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=r"00000003/checkpoint\.json: is missing.*model_path"):
        Estimator(config).train(random_input_fn)
    assert "checkpoint.json: is missing" in command(capsys, "inspect", "run")[2]
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_a_first_save_that_was_killed_before_its_marker_is_not_taken_for_a_lost_one(one_device, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    expected, estimator = one_device.run(), Estimator(small(model_path="run"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("gpt_mesh.checkpoint.native.writing._write_marker", die)
        estimator.train(random_input_fn)
    assert Path("run/checkpoint-00000003/tensors.index").exists()
    assert_same_bits(estimator.train(random_input_fn), expected)
