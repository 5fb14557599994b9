"""Layers in a loop."""

import numpy as np
import pytest
from model.variants import EXPERTS, assert_same_step, with_reference
from support import (
    DROPOUT,
    TWO_BY_TWO,
    assert_same_run,
    metrics_of,
    random_ids,
    random_input_fn,
    small,
    trained,
    weights_of,
)

from gpt_mesh import Config, Estimator
from gpt_mesh.checkpoint.native import Checkpoint
from gpt_mesh.model.stacking import periods
from gpt_mesh.planning.compile import lowered
from gpt_mesh.planning.hardware import named_hardware
from gpt_mesh.planning.plan import make_plan

SCAN = {"scan_layers": True}
NUMBERS = {**DROPOUT, "n_layer": 2, "log_grads": True, "lr": 0.003}


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("gggg", [[[0, 1, 2, 3]]]),
        ("glglg", [[[0, 2], [1, 3]], [[4]]]),
        ("gglggl", [[[0, 3], [1, 4], [2, 5]]]),
        ("dmmm", [[[0]], [[1, 2, 3]]]),
        ("ggmm", [[[0, 1]], [[2, 3]]]),
    ],
)
def test_repeating_layers_are_found(kinds, expected):
    assert [list(map(list, period)) for period in periods(kinds)] == expected


@pytest.mark.parametrize(
    "model",
    [
        {
            "n_layer": 5,
            "attention_types": ["global", "local"],
            "local_attention_radius": 5,
            **EXPERTS,
            "moe_layers": [1, 3],
        },
        {"n_layer": 3, "architecture": "llama", "share_parameters": True, "recompute_grad": True},
    ],
    ids=["periods_with_experts", "shared"],
)
def test_the_loss_and_every_gradient_equal_pytorchs(model):
    assert_same_step(*with_reference(**model, **SCAN, tokens_per_mb_per_replica=32), random_ids(4, 17))


def test_a_loop_trains_evaluates_and_samples_as_unrolled_layers_do(one_device):
    expected, run = one_device.run(NUMBERS), trained(**NUMBERS, **SCAN)
    assert any(variable.sharding.layers for variable in run.model.placed.weights.values())
    assert_same_run(run, expected)
    ours, theirs = metrics_of(run)[0], metrics_of(expected)[0]
    norms = [key for key in theirs if key.startswith("grad_norm/")]
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose(
        [ours[key] for key in norms], [theirs[key] for key in norms], rtol=1e-4, atol=1e-7
    )
    np.testing.assert_allclose(run.logits(random_ids(2, 9)), expected.logits(random_ids(2, 9)), atol=1e-4)
    prompts = ["To be", "or"]
    assert run.predict(prompts, max_new_tokens=14) == expected.predict(prompts, max_new_tokens=14)


@pytest.mark.parametrize("opt_name", ["adafactor", "muon"])
def test_a_run_moves_between_the_two_forms_with_the_same_names_and_curve(one_device, opt_name):
    numbers = {**NUMBERS, "opt_name": opt_name}
    expected, config = one_device.run(numbers), small(**numbers, **SCAN)
    Estimator(config).train(random_input_fn, max_steps=1)
    Estimator(config.replace(scan_layers=False)).train(random_input_fn, max_steps=2)
    run = Estimator(config).train(random_input_fn)
    assert_same_run(run, expected)
    ours, theirs = (Checkpoint.open(f"{x.config.model_path}/checkpoint-00000003") for x in (run, expected))
    assert ours.manifest["tensors"] == theirs.manifest["tensors"]


def test_initial_weights_have_the_same_bits():
    np.testing.assert_equal(*(weights_of(Estimator(small(n_layer=3, scan_layers=x))) for x in (True, False)))


@pytest.mark.parametrize("devices", ["tpu", pytest.param("gpus", marks=pytest.mark.long)])
def test_a_loop_on_accelerators_follows_the_cpu(one_device, as_gpus, devices):
    expected = one_device.run(NUMBERS)
    if devices == "gpus":
        as_gpus()
    placement = {**TWO_BY_TWO, "shard_state": "all", "recompute_grad": True, "tokens_per_mb_per_replica": 16}
    assert_same_run(trained(**NUMBERS, **SCAN, **placement, device="xla-cpu"), expected)


def test_a_tpus_program_does_not_grow_with_depth():
    def size(n_layer):
        return len(
            lowered(make_plan(Config.load("tiny", n_layer=n_layer, n_vocab=257), named_hardware("v5e-1"))).hlo
        )

    assert size(64) < 1.05 * size(4)


def test_the_plan_of_a_loop_counts_every_layer():
    config = Config.load("gpt2_small", train_batch_size=32, mesh_shape="x:4", layout="heads:x")
    looped, unrolled = (
        make_plan(config.replace(scan_layers=x), named_hardware("v5e-4")).estimate for x in (True, False)
    )
    for name in "parameters", "weights", "optimizer", "flops", "traffic":
        assert getattr(looped, name) == pytest.approx(getattr(unrolled, name), rel=1e-6)
    assert looped.memory == pytest.approx(unrolled.memory, rel=0.15)
