import ctypes.util
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hosts import finish, private_network
from support import command, process

from gpt_mesh.checking import checks
from gpt_mesh.mesh import collectives, programs
from gpt_mesh.ops.attention import blockwise
from gpt_mesh.training.state import TrainState

STANDARD = [
    "collectives",
    "attention",
    "float32",
    "bfloat16",
    "float16",
    "sharded_optimizer",
    "tensor_parallel",
]
STANDARD += ["sharded_state", "resume", "speed", "versions"]


def verdicts(out):
    lines = [json.loads(line) for line in out.splitlines()]
    assert all(list(line) == ["check", "ok", "detail"] for line in lines)
    return {line["check"]: line["ok"] for line in lines}


def only(monkeypatch, *names):
    by_name = checks._Checks.by_name
    monkeypatch.setattr(checks._Checks, "by_name", lambda self: {name: by_name(self)[name] for name in names})


@pytest.mark.parametrize("device", ["xla-cpu", pytest.param("cpu", marks=pytest.mark.long)])
def test_four_virtual_devices_pass_and_nothing_is_left_behind(capsys, device):
    keys = f"device={device}", "device_count=4", "n_layer=1", "n_embd=32"
    status, out, _ = command(capsys, "check", *keys, "--json")
    assert (status, verdicts(out)) == (0, dict.fromkeys(STANDARD, True))
    assert "tokens/s" in out and f"4 x {device.upper()}" in out and "tensorflow 2." in out
    assert not list(Path().iterdir())


def test_a_broken_collective_fails_its_check_and_the_layout_that_uses_it(capsys, monkeypatch):
    scatter = collectives.RuntimeCollectives.scatter
    monkeypatch.setattr(
        collectives.RuntimeCollectives, "scatter", lambda self, x, axes: scatter(self, x[::-1], axes)
    )
    monkeypatch.setattr(programs, "_verified", set())
    only(monkeypatch, "collectives", "sharded_optimizer")
    status, out, err = command(capsys, "check", "device_count=2", "--json")
    assert (status, verdicts(out)) == (
        1,
        {"collectives": False, "sharded_optimizer": False, "versions": True},
    )
    assert "A scatter of known" in out and "failed: collectives, sharded_optimizer" in err


def test_wrong_gradients_a_wrong_kernel_and_a_lost_checkpoint_each_fail(capsys, monkeypatch):
    """The sum passes the probe, and is wrong only for tensors as large as gradients."""
    total, forward = collectives.RuntimeCollectives.sum, blockwise.forward
    monkeypatch.setattr(
        collectives.RuntimeCollectives,
        "sum",
        lambda self, x, axes: total(self, x, axes) * (1.01 if np.prod(x.shape) > 999 else 1),
    )
    monkeypatch.setattr(blockwise, "forward", lambda *given: [x * 1.001 for x in forward(*given)])
    monkeypatch.setattr(TrainState, "rewind", lambda self, source: None)
    only(monkeypatch, "attention", "float32", "resume")
    status, out, _ = command(capsys, "check", "device_count=2", "precision=float32")
    failed = [line.split()[1] for line in out.splitlines() if line.startswith("FAILED")]
    assert (status, failed) == (1, ["attention", "float32", "resume"])


def test_a_given_layout_is_checked_too(capsys, monkeypatch):
    only(monkeypatch, "given_layout")
    status, out, _ = command(capsys, "check", "device_count=2", "layout=embd:x", "--json")
    assert (status, verdicts(out)) == (0, {"given_layout": True, "versions": True})


@pytest.mark.parametrize(
    ("key", "message"), [("datasets=a.txt", "has no effect"), ("devise=cpu", '"device"')]
)
def test_a_key_that_no_check_would_use_is_refused(capsys, key, message):
    status, _, err = command(capsys, "check", key)
    assert status == 2 and message in err


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize("device", ["cpu", "xla-cpu"])
def test_twelve_processes_pass(device):
    launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 12]
    with private_network() as network:
        arguments = "check", f"device={device}", "n_layer=1", "n_embd=32", "--json"
        ((out, _),) = finish(
            [network.start([*launch, sys.executable, "-m", "gpt_mesh", *arguments])], seconds=1800
        )
    assert verdicts(out) == dict.fromkeys(STANDARD, True)


@pytest.mark.skipif(
    not ctypes.util.find_library("cuda") or os.environ["GPT_MESH_TEST_GPUS"] in ("", "-1"),
    reason="needs a GPU",
)
def test_this_machines_gpus_pass():
    hidden = "CUDA_VISIBLE_DEVICES", "XLA_FLAGS", "TF_XLA_FLAGS", "JAX_PLATFORMS"
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    if (visible := os.environ["GPT_MESH_TEST_GPUS"]) != "all":
        environment["CUDA_VISIBLE_DEVICES"] = visible
    out, err = process("check", "--json", env=environment).communicate()
    if "is not installed" in err:
        pytest.skip('needs pip install ".[gpu]"')
    assert " x GPU" in out and all(verdicts(out).values()), (out, err)
