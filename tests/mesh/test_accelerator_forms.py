"""What a TPU or a GPU would run, executed here."""

import dataclasses
import functools

import numpy as np
import pytest
from mesh.replicas import ReplicaMesh
from support import DROPOUT, TWO_BY_TWO, assert_same_run, metrics_of, small, trained
from tensorflow.python.eager import context

from gpt_mesh import Estimator, InputError, accelerators
from gpt_mesh.mesh import hardware, tpu
from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.mesh.shim import tf
from gpt_mesh.planning import machine

NUMBERS = {**DROPOUT, "train_batch_size": 6}
PLACEMENTS = {
    "tensor": {**TWO_BY_TWO, "shard_state": "optimizer"},
    "gpt3": {
        **TWO_BY_TWO,
        "layout": "batch:x,memory_length:y,embd:y",
        "shard_state": "all",
        "recompute_grad": True,
        "tokens_per_mb_per_replica": 16,
    },
}


needs_xla = pytest.mark.skipif(
    not hardware.has_cpu_compiler(), reason="TensorFlow's TPU build has no XLA for CPUs"
)


def use_jit_mode(monkeypatch, jit_mode):
    monkeypatch.setattr(
        machine,
        "find_devices",
        lambda *args: dataclasses.replace(hardware.find_devices(*args), jit_mode=jit_mode),
    )


@needs_xla
@pytest.mark.parametrize(
    ("placement", "iterations"), [pytest.param("tensor", 1, marks=pytest.mark.long), ("gpt3", 2)]
)
def test_the_whole_xla_step_on_four_replicas_follows_the_cpu(one_device, monkeypatch, placement, iterations):
    one_device.run(NUMBERS)
    monkeypatch.setattr(machine, "Mesh", ReplicaMesh)
    monkeypatch.setattr(ReplicaMesh, "steps_per_call", iterations)
    one_device.check(NUMBERS, PLACEMENTS[placement])


@needs_xla
def test_stages_in_the_whole_xla_step_follow_the_cpu(one_device, monkeypatch):
    numbers = {**NUMBERS, "n_layer": 2}
    one_device.run(numbers)
    monkeypatch.setattr(machine, "Mesh", ReplicaMesh)
    one_device.check(numbers, {**TWO_BY_TWO, "layout": "layers:x,vocab:x,heads:y,intermediate_expanded:y"})


def executed_graphs(action):
    """The graphs that TensorFlow ran, after XLA's clusters were cut out."""
    context.enable_run_metadata()
    try:
        action()
        return [
            graph for each in context.export_run_metadata().function_graphs for graph in each.partition_graphs
        ]
    finally:
        context.disable_run_metadata()


@pytest.mark.parametrize("placement", ["tensor", pytest.param("gpt3", marks=pytest.mark.long)])
def test_the_step_for_several_gpus_is_compiled_and_follows_the_cpu(one_device, as_gpus, placement):
    one_device.run(NUMBERS)
    as_gpus()
    graphs = executed_graphs(lambda: one_device.check(NUMBERS, PLACEMENTS[placement]))
    kinds = {node.op for graph in graphs for node in graph.node}
    assert {"_XlaRun", "CollectiveReduceV2"} <= kinds
    assert not {kind for kind in kinds if "MatMul" in kind}


def test_the_backward_pass_does_not_wait_for_the_sums_of_its_buckets(one_device, as_gpus):
    one_device.run(NUMBERS)
    as_gpus()
    graphs = executed_graphs(lambda: one_device.check(NUMBERS, {"device_count": 2, "layout": "batch:x"}))
    nodes = {node.name: node for node in max(graphs, key=lambda graph: len(graph.node)).node}

    @functools.cache
    def needs(name):
        inputs = {each.lstrip("^").partition(":")[0] for each in nodes[name].input}
        return inputs.union(*map(needs, inputs))

    runs, sums = (
        {name for name in nodes if nodes[name].op == op} for op in ("_XlaRun", "CollectiveReduceV2")
    )
    # Of a sum, the clusters that are free to run beside it.
    beside = [{run for run in runs - needs(name) if name not in needs(run)} for name in sums]
    feeding_later_sums = [runs_ & set().union(*map(needs, sums)) for runs_ in beside]
    assert sum(len(clusters) >= 2 for clusters in feeding_later_sums) >= 2


@needs_xla
@pytest.mark.parametrize("device", ["one_gpu", "plug_in"])
def test_the_step_for_one_gpu_or_a_plug_in_follows_the_cpu(one_device, monkeypatch, as_gpus, device):
    expected = one_device.run(NUMBERS).predict("To be", max_new_tokens=8, top_p=0.9)
    as_gpus() if device == "one_gpu" else use_jit_mode(monkeypatch, JitMode.OFF)
    run = trained(**NUMBERS)
    assert_same_run(run, one_device.run(NUMBERS))
    assert run.predict("To be", max_new_tokens=8, top_p=0.9) == expected


@needs_xla
def test_the_tpu_launcher_drives_a_strategy_several_steps_a_call(one_device, monkeypatch):
    """A strategy over one CPU stands in for the TPU's; no resolver is made."""
    one_device.run(NUMBERS)
    monkeypatch.setattr(tpu, "_strategy", lambda name: tf.distribute.MirroredStrategy(["CPU:0"]))
    monkeypatch.setattr(tpu, "run_pure", tf.function(tpu.run_pure, jit_compile=True, autograph=False))
    one_device.check(NUMBERS, {"tpu": "stand-in", "iterations": 2})


def test_a_tpu_that_is_not_there_is_an_error_before_any_connection(monkeypatch):
    monkeypatch.setattr(tpu, "_strategy", lambda name: pytest.fail("It tried to connect."))
    with pytest.raises(InputError, match="no TPU on this machine"):
        trained(device="tpu")


def test_a_gpu_without_its_libraries_is_never_a_silent_cpu_run(monkeypatch):
    cpus = tf.config.list_physical_devices("CPU")
    monkeypatch.setattr(
        tf.config, "list_physical_devices", lambda kind=None: cpus if kind in (None, "CPU") else []
    )
    monkeypatch.setattr(accelerators, "nvidia_gpu_present", lambda: True)
    with pytest.raises(InputError, match=r'pip install "tensorflow\[and-cuda\]".*device=cpu'):
        trained(device="auto")
    assert len(metrics_of(trained(device="cpu"))) == 3


def test_an_absent_plug_in_and_too_many_devices_are_named():
    with pytest.raises(InputError, match='no "xpu" here, only cpu'):
        trained(device="xpu")
    with pytest.raises(InputError, match="device_count: 64"):
        Estimator(small(device_count=64)).logits([[1]])


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_sixteen_bits_on_a_mesh_stay_close_to_float32(one_device, precision):
    run = trained(**NUMBERS, **TWO_BY_TWO, precision=precision, shard_state="all")
    for key in "loss", "grad_norm":
        np.testing.assert_allclose(metrics_of(run, key), metrics_of(one_device.run(NUMBERS), key), rtol=0.02)
