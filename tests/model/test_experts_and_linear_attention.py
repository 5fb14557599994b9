import numpy as np
import pytest
from model.variants import EXPERTS, assert_same_step, with_reference
from reference import Reference
from support import TWO_BY_TWO, random_ids, small, weights_of

from gpt_mesh.planning.hardware import named_hardware
from gpt_mesh.planning.plan import make_plan

BOTH = {"n_layer": 1, "attention_types": ["linear"], **EXPERTS, "moe_layers": [0]}


@pytest.mark.parametrize(
    "placement",
    [
        {"layout": "batch:x,experts:x,expert_hidden:y,heads:y", "shard_state": "optimizer"},
        {"layout": "batch:x,heads:y,vocab:y,intermediate_expanded:y,experts:y", "shard_state": "all"},
        {"layout": "sequence:x,experts:x,memory_length:y,embd:y", "recompute_grad": True},
        {"layout": "sequence:x,features_per_head:y,experts:y", "tokens_per_mb_per_replica": 32},
    ],
    ids=lambda placement: placement["layout"],
)
def test_gated_experts_and_grouped_linear_attention_equal_plain_pytorch_under(placement):
    models = with_reference(**BOTH, architecture="llama", n_kv_head=2, **TWO_BY_TWO | placement)
    counted = (np.arange(16) >= np.array([0, 15, 3, 16])[:, None]).astype(np.float32)
    assert_same_step(*models, random_ids(4, 17), counted)


def test_no_token_is_dropped_when_all_choose_the_same_experts():
    estimator, _ = with_reference(**EXPERTS)
    # The norm's bias outweighs every token, and the router sends that direction to experts 3 and 1.
    weights = estimator.model.placed.weights
    weights["layer_1/mlp_norm/bias"].load(np.full(32, 3, np.float32).__getitem__)
    weights["layer_1/mlp/router"].load(np.tile(np.float32([0, 0.02, 0, 0.03]), (32, 1)).__getitem__)
    reference = Reference(estimator.config, weights_of(estimator))
    assert_same_step(estimator, reference, random_ids(4, 17))
    used = reference.gradients()["layer_1/mlp/experts/out/weight"].any(axis=(1, 2))
    assert used.tolist() == [False, True, False, True]


def planned(**overrides):
    return make_plan(small(**overrides), named_hardware("h100")).estimate


def test_many_experts_cost_little_more_than_two():
    shape = {"n_ctx": 1024, "n_embd": 512, "moe_layers": [0], "attention_types": ["none"]}
    two, many = (planned(**shape, moe_params={"moe_num_experts": count}) for count in (2, 32))
    assert many.parameters > 10 * two.parameters and many.flops < 1.1 * two.flops


def test_linear_attentions_time_and_memory_grow_with_the_context_and_not_its_square():
    short, long = (planned(attention_types=["linear"], n_ctx=n) for n in (2048, 16384))
    assert long.flops < 8.1 * short.flops and long.activations < 8.1 * short.activations
