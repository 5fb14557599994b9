"""What a TPU or a GPU would run, launched as it would be there."""

import dataclasses
import re

import numpy as np
import pytest
from support import DROPOUT, TWO_BY_TWO, XLA, assert_same_run, metrics_of, random_input_fn, small, trained

from gpt_mesh import Estimator, Hook, InputError
from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh import hardware, pjrt
from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.planning import machine
from gpt_mesh.planning.compile import lowered
from gpt_mesh.planning.hardware import named_hardware
from gpt_mesh.planning.plan import make_plan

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


@pytest.mark.parametrize("layout", ["layers:x,vocab:x,heads:y,intermediate_expanded:y", "layers:x,batch:y"])
def test_stages_follow_the_cpu(one_device, layout):
    one_device.check({**NUMBERS, "n_layer": 2}, {**TWO_BY_TWO, **XLA, "layout": layout})


def test_stages_send_to_their_neighbours_alone():
    config = small(n_layer=4, mesh_shape="x:4", layout="layers:x")
    text = str(
        pjrt.arguments_of(
            lowered(make_plan(config, named_hardware("v5e-4"))).hlo, {}, pjrt.cpus(4, None), {}
        )[0]
    )
    pairs = set(re.findall(r"source_target_pairs = dense<(.*?)>", text))
    assert pairs == {"[[0, 1], [1, 2], [2, 3], [3, 0]]", "[[0, 3], [1, 0], [2, 1], [3, 2]]"}
    # What is summed is flat: gradients and metrics, and no activations.
    sums = re.findall(r"(?s)stablehlo.all_reduce.*?\}\) : \(tensor<(\w+)>", text)
    assert sums and not any("x16x32" in shape for shape in sums) and "all_gather" not in text


@pytest.mark.parametrize("placement", ["one", "tensor", pytest.param("gpt3", marks=pytest.mark.long)])
def test_gpus_train_score_and_sample_as_the_cpu(one_device, as_gpus, placement):
    cpu, options = one_device.run(NUMBERS), {"max_new_tokens": 40, "top_p": 0.9, "top_k": 20}
    expected = cpu.predict("To be", **options), cpu.evaluate(random_input_fn, steps=1)["loss"]
    as_gpus()
    run = trained(**NUMBERS, **PLACEMENTS.get(placement, {}))
    assert_same_run(run, cpu)
    assert run.predict("To be", **options) == expected[0]
    assert run.evaluate(random_input_fn, steps=1)["loss"] == pytest.approx(expected[1], rel=1e-5)


def test_later_steps_update_in_place_and_copy_only_the_batch_and_the_metrics(monkeypatch):
    calls, places = [], []

    class Watch(Hook):
        def begin(self, estimator):
            self.estimator = estimator

        def after_step(self, metrics):
            state = self.estimator.run.state.variables.values()
            places.append([variable.slices[0].array.unsafe_buffer_pointer() for variable in state])
            calls.append("step")

    def recorded(name):
        function = getattr(pjrt, name)

        def call(value, *rest):
            calls.append((name, getattr(value, "shape", None)))
            return function(value, *rest)

        return call

    for name in "load", "put", "get":
        monkeypatch.setattr(pjrt, name, recorded(name))
    Estimator(small(**XLA, train_steps=4)).train(random_input_fn, hooks=[Watch()])
    third = calls[[index for index, call in enumerate(calls) if call == "step"][1] + 1 :]
    batch = [("put", shape) for shape in [(4, 17), (), (5,), (4, 16)]]
    assert third[: third.index("step")] == [*batch, ("get", (3,))]
    assert places[1] == places[2] == places[3]


def test_an_output_that_is_passed_on_is_overwritten_as_a_cache_is():
    mesh = machine.Machine(small(**XLA)).mesh(Layout())
    first, second = (mesh.program(lambda device, _, x: {"cache": x["cache"] + 1}, {}) for _ in range(2))
    states = first([{"cache": np.zeros(64, np.float32)}])
    place = states[0]["cache"].array.unsafe_buffer_pointer()
    (state,) = second(second(states))
    assert state["cache"].array.unsafe_buffer_pointer() == place and set(state["cache"].numpy()) == {3}


def test_the_step_for_a_plug_in_follows_the_cpu(one_device, monkeypatch):
    def find_devices(*arguments):
        return dataclasses.replace(hardware.find_devices(*arguments), jit_mode=JitMode.OFF)

    expected = one_device.run(NUMBERS).predict("To be", max_new_tokens=8, top_p=0.9)
    monkeypatch.setattr(machine, "find_devices", find_devices)
    run = trained(**NUMBERS)
    assert_same_run(run, one_device.run(NUMBERS))
    assert run.predict("To be", max_new_tokens=8, top_p=0.9) == expected


def test_an_absent_plug_in_and_too_many_devices_are_named():
    with pytest.raises(InputError, match='no "xpu" here, only cpu'):
        trained(device="xpu")
    with pytest.raises(InputError, match="device_count: 64"):
        Estimator(small(device_count=64)).logits([[1]])


@pytest.mark.parametrize(("precision", "device"), [("bfloat16", "cpu"), ("float16", "xla-cpu")])
def test_sixteen_bits_on_a_mesh_stay_close_to_float32(one_device, precision, device):
    run = trained(**NUMBERS, **TWO_BY_TWO, precision=precision, shard_state="all", device=device)
    for key in "loss", "grad_norm":
        np.testing.assert_allclose(metrics_of(run, key), metrics_of(one_device.run(NUMBERS), key), rtol=0.02)
