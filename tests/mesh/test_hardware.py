"""Finding GPUs and TPUs, with a folder for the PCI bus and a list for what PJRT finds."""

import importlib.util
import os
import types

import pytest
from support import command, metrics_of, small, trained

from gpt_mesh import InputError
from gpt_mesh.errors import RunError
from gpt_mesh.host import accelerators
from gpt_mesh.mesh import cluster, faults, hardware, pjrt
from gpt_mesh.mesh.shim import tf
from gpt_mesh.planning.hardware import GIB
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.storage import precision_of


@pytest.fixture
def attach_a_tpu(monkeypatch, tmp_path):
    (tmp_path / "pci/0").mkdir(parents=True)
    for name, value in {"vendor": "0x1ae0", "device": "0x0063", "subsystem_device": "0x0000"}.items():
        (tmp_path / "pci/0" / name).write_text(value + "\n")
    monkeypatch.setattr(accelerators, "_PCI", tmp_path / "pci")


@pytest.fixture
def found(monkeypatch):
    """Has PJRT find these devices in each of the processes, of which this is the last."""

    def find(kind, count, processes=1, **fields):
        client = types.SimpleNamespace(process_index=lambda: processes - 1)
        fields |= {"client": client, "device_kind": kind, "memory_stats": lambda: None}
        devices = [
            types.SimpleNamespace(id=n, process_index=n // count, **fields) for n in range(count * processes)
        ]
        monkeypatch.setattr(pjrt, "accelerators", lambda *_: devices)

    monkeypatch.setattr(hardware, "missing_runtime", lambda kind: None)
    monkeypatch.setattr(cluster, "_settled", [])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return find


@pytest.mark.parametrize(
    ("kind", "gib"), [("TPU v2", 8), ("TPU v4", 32), ("TPU v5 lite", 16), ("TPU v5", 95), ("TPU v6 lite", 32)]
)
def test_a_pods_worker_gets_its_place_and_its_generation_from_its_chips(attach_a_tpu, found, kind, gib):
    found(kind, 4, processes=2)
    machine = Machine(small(tpu="pod"))
    assert (list(machine.devices.names), machine.devices.count) == ([4, 5, 6, 7], 8)
    assert (machine.hardware.memory, cluster.process_place()) == (gib * GIB, (1, 2))


def test_away_from_a_tpu_its_name_gives_the_command_that_starts_its_workers(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["/bin/gpt-mesh", "train", "tiny", "--tpu", "pod"])
    status, _, err = command(capsys, "train", "tiny", "--tpu", "pod")
    assert status == 2
    assert (
        "\ngcloud compute tpus tpu-vm ssh pod --worker=all --command 'gpt-mesh train tiny --tpu pod'" in err
    )
    with pytest.raises(InputError, match="no TPU on this machine"):
        trained(device="tpu")


def test_a_tpu_without_its_runtime_is_never_a_silent_cpu_run(attach_a_tpu, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install ".\[tpu\]".*device=cpu'):
        Machine(small())


def test_nor_is_a_gpu_that_only_its_driver_shows_as_under_wsl(monkeypatch):
    monkeypatch.setattr(accelerators, "visible_gpus", lambda: ["a"])
    assert len(metrics_of(trained(device="cpu"))) == 3
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install ".\[gpu\]".*device=cpu'):
        Machine(small())


@pytest.mark.parametrize(("capability", "precision"), [("7.5", "float16"), ("12.0", "bfloat16")])
def test_gpus_take_memory_as_they_need_it_and_meet_on_loopback(found, monkeypatch, capability, precision):
    monkeypatch.setattr(accelerators, "visible_gpus", lambda: ["a", "b"])
    found("NVIDIA GPU", 2, compute_capability=capability)
    machines = [Machine(small(deterministic=wanted)) for wanted in (False, True)]
    assert [
        (precision_of(small(precision="auto"), one.hardware), one.devices.gpu.deterministic)
        for one in machines
    ] == [
        (precision, False),
        (precision, True),
    ]
    assert (os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], os.environ["NCCL_SOCKET_IFNAME"]) == ("false", "=lo")


def test_float32_matmuls_are_not_rounded():
    tf.config.experimental.enable_tensor_float_32_execution(True)
    Machine(small())
    square = tf.function(lambda x: x @ x, jit_compile=True, autograph=False)
    assert "operand_precision={highest,highest}" in square.experimental_get_compiler_ir(tf.ones([2, 2]))(
        "hlo"
    )


def test_faults_of_memory_nccl_and_the_cache_are_explained():
    assert "recompute_grad" in str(faults.of_xla(RuntimeError("RESOURCE_EXHAUSTED: Out of memory")))
    assert "GPU of its own" in str(faults.of_xla(RuntimeError("INTERNAL: NCCL operation failed")))
    with pytest.raises(RunError, match=r"Remove .*xla"), faults.plain_errors():
        raise tf.errors.InternalError(None, None, "Serialized cache key does not match.")
