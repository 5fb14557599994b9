import numpy as np
import pytest
from reference import Reference
from support import TWO_BY_TWO, gradients_of, perturbed, random_ids, relative_error, small, weights_of

from gpt_mesh import Config, Estimator
from gpt_mesh.model import parameters_of

NEO = {"architecture": "gpt_neo"}
VARIANTS = {
    "gpt2": {},
    "gpt_neo": NEO,
    "llama": {"architecture": "llama", "n_kv_head": 2, "no_weight_tie": True, "qk_norm": True},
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
}


@pytest.mark.parametrize("mesh", [{}, TWO_BY_TWO], ids=["one_device", "two_by_two"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_every_gradient_equal_plain_pytorch(variant, mesh):
    estimator = perturbed(Estimator(small(**VARIANTS[variant], **mesh)))
    reference, ids = Reference(estimator.config, weights_of(estimator)), random_ids(4, 17)
    assert (
        relative_error(estimator.logits(ids[:, :-1]), reference.logits(ids[:, :-1]).detach().numpy()) < 1e-5
    )
    loss, gradients = gradients_of(estimator, ids)
    assert loss == pytest.approx(reference.backward(ids), rel=1e-5)
    assert relative_error(gradients, reference.gradients()) < 1e-5


@pytest.mark.parametrize("kind", ["global", "local"])
def test_a_context_of_several_attention_blocks_equals_plain_pytorch(kind):
    config = small(
        n_layer=1, n_ctx=600, train_batch_size=1, attention_types=[kind], local_attention_radius=100
    )
    estimator, ids = perturbed(Estimator(config)), random_ids(1, 601)
    reference = Reference(config, weights_of(estimator))
    loss, gradients = gradients_of(estimator, ids)
    assert loss == pytest.approx(reference.backward(ids), rel=1e-5)
    assert relative_error(gradients, reference.gradients()) < 1e-5


def test_attention_can_be_kept_within_documents():
    estimator, ids = perturbed(Estimator(small(mask_documents=True))), random_ids(4, 17)
    ids[0, 5] = ids[1, 0] = ids[1, 9] = ids[1, 10] = 256
    reference = Reference(estimator.config, weights_of(estimator))
    loss, gradients = gradients_of(estimator, ids)
    assert loss == pytest.approx(reference.backward(ids, eos_id=256), rel=1e-5)
    assert relative_error(gradients, reference.gradients()) < 1e-5


def test_micro_batches_with_unequal_counts_give_the_gradient_of_one_batch():
    estimator, ids = (
        perturbed(Estimator(small(train_batch_size=7, tokens_per_mb_per_replica=64))),
        random_ids(7, 17),
    )
    counted = (np.arange(16) >= np.array([0, 15, 3, 16, 9, 14, 1])[:, None]).astype(np.float32)
    reference = Reference(estimator.config, weights_of(estimator))
    loss, gradients = gradients_of(estimator, ids, counted)
    assert loss == pytest.approx(reference.backward(ids, counted), rel=1e-5)
    assert relative_error(gradients, reference.gradients()) < 1e-5


def test_a_loss_in_several_chunks_is_the_same_loss(monkeypatch):
    monkeypatch.setattr("gpt_mesh.ops.loss._CHUNK_LOGITS", 6000)
    estimator, ids = perturbed(Estimator(small(**NEO, no_weight_tie=True))), random_ids(4, 17)
    reference = Reference(estimator.config, weights_of(estimator))
    loss, gradients = gradients_of(estimator, ids)
    assert loss == pytest.approx(reference.backward(ids), rel=1e-5)
    assert relative_error(gradients, reference.gradients()) < 1e-5


def test_gpt2_small_has_exactly_openais_parameters():
    parameters = parameters_of(Config.load("gpt2_small").model)
    assert sum(np.prod(parameter.shape) for parameter in parameters.values()) == 124_439_808
