"""Small models that between them set every key that changes what a model computes."""

import pytest
from reference import Reference
from support import gradients_of, perturbed, relative_error, small, weights_of

from gpt_mesh import Estimator

NEO = {"architecture": "gpt_neo"}
EXPERTS = {"moe_layers": [1], "moe_params": {"moe_num_experts": 4, "moe_loss_coef": 0.5}}
LINEAR = {"attention_types": ["linear", "global"]}
VARIANTS = {
    "gpt2": {},
    "llama": {
        "architecture": "llama",
        "n_kv_head": 2,
        "no_weight_tie": True,
        "qk_norm": True,
        "ngram_embeddings": [31, 64],
    },
    "local_and_memory_keys": {
        "attention_types": ["global", "local"],
        "local_attention_radius": 5,
        "num_mem_kv": 3,
    },
    "neo_macaron_scalenorm_untied": {
        **NEO,
        "macaron": True,
        "scalenorm": True,
        "no_weight_tie": True,
        "rotary_emb": True,
    },
    "neo_axial_rezero_none": {
        **NEO,
        "axial_pos_emb": [4, 4],
        "rezero": True,
        "attention_types": ["global", "none"],
    },
    "shared_glu_macaron_scalenorm": {
        "share_parameters": True,
        "mlp_glu": True,
        "macaron": True,
        "scalenorm": True,
    },
    "neo_linear_and_experts": {**NEO, **LINEAR, **EXPERTS},
}


def with_reference(**overrides):
    estimator = perturbed(Estimator(small(**{"n_layer": 2} | overrides)))
    return estimator, Reference(estimator.config, weights_of(estimator))


def assert_same_step(estimator, reference, ids, counted=None):
    """The loss and the gradients, each gradient also on its own so that a small one cannot hide."""
    loss, gradients = gradients_of(estimator, ids, counted)
    eos_id = 256 if estimator.config.mask_documents else None
    assert loss == pytest.approx(reference.backward(ids, counted, eos_id), rel=1e-5)
    expected = reference.gradients()
    assert relative_error(gradients, expected) < 1e-5
    for name in expected:
        assert "key/bias" in name or relative_error(gradients[name], expected[name]) < 1e-3, name
