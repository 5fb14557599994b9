import os

import numpy as np
import pytest
from mesh.draws import draw
from support import DROPOUT, TWO_BY_TWO, assert_same_bits, assert_same_run, small, trained, weights_of

from gpt_mesh import Estimator
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import make_plan
from gpt_mesh.training.state import TrainState

NUMBERS = {**DROPOUT, "train_batch_size": 6}


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPT_MESH_DRAWS", 6))))
def test_any_placement_gives_the_numbers_of_one_device(one_device, seed, record_property, request):
    numbers, placement = draw(seed)
    # More prompts than rows, of which some end early.
    prompts, options = ["To be", "a", "or not"], {"max_new_tokens": 8, "stop": list("aeiou")}
    samples = "mlm_training" in numbers or one_device.run(numbers).predict(prompts, **options)
    one_device.run(numbers)
    # Each device compiles the kernels of each new layout, which takes most of the time. The code is the same without.
    if seed % 4 == 0:
        request.getfixturevalue("compiled_kernels")
    if seed % 4 in (0, 3):
        request.getfixturevalue("small_tiles")()
    if seed % 4 == 1:
        request.getfixturevalue("as_gpus")()
    device = os.environ.get("GPT_MESH_DEVICE", "xla-cpu" if seed % 4 == 2 else "cpu")
    run = trained(**numbers | placement, device=device, predict_batch_size=2)
    record_property("errors", assert_same_run(run, one_device.run(numbers)))
    if "mlm_training" not in numbers and (device == "xla-cpu" or seed % 4 < 2):
        assert run.predict(prompts, **options) == samples


@pytest.mark.parametrize(
    "layout",
    ["intermediate_expanded:x,heads:x,vocab:x,memory_length:y,embd:y", "batch:x,memory_length:y,embd:y"],
)
def test_gpt_neos_own_layouts_give_the_numbers_of_one_device(one_device, layout):
    one_device.check(NUMBERS, {"device_count": 8, "mesh_shape": "x:4,y:2", "layout": layout})


def test_twenty_steps_with_dropout_on_two_by_two_follow_one_device(one_device):
    one_device.check({**DROPOUT, "n_layer": 2, "train_steps": 20, "lr": 0.001}, TWO_BY_TWO)


@pytest.mark.parametrize(
    "settings",
    [{}, {"architecture": "llama", **TWO_BY_TWO, "layout": "batch:x,embd:y"}],
    ids=["gpt2", "llama"],
)
def test_computing_norms_and_activations_again_saves_memory_and_changes_no_bit(monkeypatch, settings):
    def run():
        estimator = trained(**NUMBERS | settings)
        return estimator, make_plan(estimator.config, Machine(estimator.config).hardware).estimate.activations

    keeping, more = run()
    monkeypatch.setattr("gpt_mesh.planning.plan.SELECTIVE_RECOMPUTE_ELEMENTS", 0)
    lean, less = run()
    assert_same_bits(lean, keeping)
    assert less < more


def test_a_vocabulary_of_50257_splits_four_ways(one_device):
    one_device.check({"n_vocab": 50257}, {"device_count": 4, "mesh_shape": "x:4", "layout": "vocab:x"})


def test_a_mesh_of_eight_is_refitted_to_one_device_with_one_line_saying_so(one_device, capsys):
    one_device.check(NUMBERS, {"mesh_shape": "x:4,y:2", "layout": "batch:x,memory_length:y,embd:y"})
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "refitted" in line]
    assert "x:4,y:2" in line and "x:1,y:1" in line


def test_initial_weights_do_not_depend_on_the_layout():
    whole, split = (
        weights_of(Estimator(small(n_layer=2, **mesh))) for mesh in ({}, {**TWO_BY_TWO, "shard_state": "all"})
    )
    for name, value in whole.items():
        np.testing.assert_allclose(split[name], value, rtol=1e-6)
    table = whole["token_embedding"]
    assert abs(table.mean()) < 1e-3 and table.std() == pytest.approx(0.02, rel=0.03)
    assert not np.allclose(whole["layer_0/mlp/in/weight"], whole["layer_1/mlp/in/weight"])


def test_each_device_holds_only_its_slice():
    estimator = Estimator(small(**TWO_BY_TWO))
    whole, slices = (
        weights_of(estimator)["layer_0/mlp/in/weight"],
        estimator.model.placed.weights["layer_0/mlp/in/weight"].slices,
    )
    assert len({variable.device for variable in slices.values()}) == 4
    for device, variable in slices.items():
        np.testing.assert_array_equal(variable.numpy(), np.split(whole, 2, axis=1)[device % 2])
    assert estimator.model.placed.weights["token_embedding"].slices[0].shape == (129, 32)


def test_bytes_on_a_device_fall_with_state_sharding_and_tensor_parallelism():
    def held(**placement):
        config = small(n_layer=2, n_vocab=256, device_count=4, mesh_shape="x:4", **placement)
        machine, inputs = Machine(config), Estimator(config).inputs
        state = TrainState(inputs, machine, make_plan(config, machine.hardware), Boundaries())
        return sum(variable.slices[0].numpy().nbytes for variable in state.variables.values())

    # Weights and two moments; vectors, 2% of this model, are not sharded.
    whole = held(layout="batch:x")
    assert held(layout="batch:x", shard_state="optimizer") / whole == pytest.approx(
        1 / 3 + 2 / 3 / 4, abs=0.03
    )
    assert held(layout="batch:x", shard_state="all") / whole == pytest.approx(1 / 4, abs=0.03)
    assert held(layout="heads:x,intermediate_expanded:x,vocab:x") / whole == pytest.approx(1 / 4, abs=0.03)


def test_parts_of_a_batch_side_by_side_give_the_numbers_of_the_whole(one_device, monkeypatch, capsys):
    one_device.run(NUMBERS)
    assert "side by side" not in capsys.readouterr().err
    monkeypatch.setattr("gpt_mesh.planning.plan.concurrent_micro_batches", lambda config: 2)
    one_device.check(NUMBERS, {})
    assert "in 2 micro-batches side by side" in capsys.readouterr().err
