"""Pipeline stages. They also join the random draws, and the tests of accelerators' forms and of several processes."""

import dataclasses
import re
import shutil

import numpy as np
import pytest
from jax._src.lib import xla_client
from support import DROPOUT, assert_same_run, metrics_of, random_ids, random_input_fn, small, trained

from gpt_mesh import Config, Estimator, InputError
from gpt_mesh.planning.compile import lowered
from gpt_mesh.planning.hardware import named_hardware
from gpt_mesh.planning.plan import make_plan

NUMBERS = {**DROPOUT, "n_layer": 4, "train_batch_size": 6, "log_grads": True}
FOUR = {"device_count": 4, "mesh_shape": "x:4", "layout": "layers:x"}
TWO = {"device_count": 2, "mesh_shape": "x:2", "layout": "layers:x,vocab:x"}


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    return trained(**NUMBERS, **FOUR, model_path=str(tmp_path_factory.mktemp("staged") / "run"))


def test_four_stages_give_the_numbers_of_one_device(one_device, staged):
    plain = one_device.run(NUMBERS)
    assert_same_run(staged, plain)
    for layer in range(4):
        key = f"grad_norm/layer_{layer}/mlp/in/weight"
        np.testing.assert_allclose(metrics_of(staged, key), metrics_of(plain, key), rtol=1e-4)


def test_stages_score_and_sample_as_one_device_does(one_device, staged):
    plain, ids = one_device.run(NUMBERS), random_ids(3, 16)
    np.testing.assert_allclose(staged.logits(ids), plain.logits(ids), atol=1e-4)
    ours, theirs = (
        run.predict(["To be", "Or"], max_new_tokens=8, temperature=0.05) for run in (staged, plain)
    )
    assert ours == theirs


def test_each_of_four_stages_holds_a_quarter_of_the_layers_and_of_their_state(one_device, staged):
    def held(run, device):
        state = run.run.state.variables
        return sum(x.slices[device].numpy().nbytes for name, x in state.items() if name.startswith("layer"))

    whole = held(one_device.run(NUMBERS), 0)
    assert whole == 3 * 4 * 4 * (12 * 32 * 32 + 13 * 32)  # Weights and two moments of four GPT-2 layers.
    assert [held(staged, device) for device in range(4)] == [whole / 4] * 4


def test_a_checkpoint_goes_from_four_stages_to_one_device_and_on_to_two_stages(one_device, staged):
    shutil.copytree(staged.config.model_path, "moved")
    Estimator(small(**NUMBERS, model_path="moved")).train(random_input_fn, max_steps=4)
    moved = Estimator(small(**NUMBERS, **TWO, model_path="moved")).train(random_input_fn, max_steps=5)
    assert_same_run(moved, Estimator(one_device.copy("plain", **NUMBERS)).train(random_input_fn, max_steps=5))


def traced(**placement):
    """The plan, and its step as XLA gets it."""
    config = small(n_layer=4, mesh_shape="x:4", layout="layers:x", tokens_per_mb_per_replica=16, **placement)
    plan = make_plan(config, named_hardware("v5e-4"))
    return plan, xla_client.XlaComputation(lowered(plan)[0]).as_hlo_text()


def test_only_activations_cross_and_those_that_are_held_do_not_grow_with_the_micro_batches():
    (few, hlo), (many, longer) = traced(train_batch_size=8), traced(train_batch_size=64)
    assert (few.batching.count, many.batching.count) == (8, 64)
    sent = re.findall(r"= (\w+\[[\d,]*\])\S* collective-permute\(.*source_target_pairs=(\S*\})", hlo)
    assert sorted(sent) == [
        ("f32[1,16,32]", "{{0,1},{1,2},{2,3},{3,0}}"),
        ("f32[1,16,32]", "{{0,3},{1,0},{2,1},{3,2}}"),
    ]
    # Once a step all stages sum the metrics, and the gradients of the embeddings and the last norm.
    shared = re.findall(r"= \w+\[([\d,]*)\]\S* (?:all-gather|all-reduce|reduce-scatter)\(", hlo)
    assert sorted(map(int, shared)) == [3, (257 + 16 + 2) * 32 + 1]
    # The MLP's activations of seven micro-batches, for one layer.
    rings = [set(re.findall(r"f32\[(\d+),1,16,128\]", text)) - {"1"} for text in (hlo, longer)]
    assert rings == [{"7"}, {"7"}]
    assert few.estimate.activations == many.estimate.activations


def test_the_plan_counts_the_time_that_stages_wait():
    config = Config.load(
        "gpt3_XL", mesh_shape="x:4", layout="layers:x", train_batch_size=12, shard_state="none"
    )
    plan = make_plan(config, named_hardware("4xa100-80gb"))
    assert plan.batching.count == 12
    assert plan.estimate.idle == pytest.approx(3 / (12 + 3), rel=0.05)  # Huang et al., 2019.


def test_auto_takes_stages_over_slow_links_and_not_over_fast_ones():
    config = Config.load("gpt2_medium", train_batch_size=32, mesh_shape="auto", layout="auto")
    together = named_hardware("2xa100-80gb")
    apart = dataclasses.replace(named_hardware("2xrtx4090"), per_host=1)
    assert str(make_plan(config, together).layout) == "batch:x"
    assert make_plan(config, apart).layout.parts("layers") == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_layer": 6}, r'"layers" has size 6.*would work: 1, 2, 3, 6\.'),
        ({"n_layer": 4, "attention_types": ["global", "local"]}, r"size 2 .*like groups.*would work: 1, 2\."),
        ({"n_layer": 4, "share_parameters": True}, r"weights of its own.*would work: 1\."),
        ({"n_layer": 4, "freeze": "layer_0,layer_2"}, r"freeze: .*would work: 1, 2\."),
        ({"n_layer": 4, "scan_layers": False}, "scan_layers: .*needs the loop"),
        ({"n_layer": 4, "layout": "layers:x,batch:x"}, "Give them different axes"),
    ],
)
def test_layers_that_cannot_be_staged_are_named_with_the_fix(settings, message):
    with pytest.raises(InputError, match=message):
        trained(**FOUR | settings)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [{"lora_rank": 2}, {"freeze": "layer_*,*_embedding"}], ids=["lora", "head"]
)
def test_stages_that_train_in_part(one_device, settings):
    one_device.check({**DROPOUT, "n_layer": 2, **settings}, {**TWO, "recompute_grad": True})
