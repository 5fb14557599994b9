import numpy as np
import pytest
import torch
from model.variants import LINEAR, NEO, VARIANTS, assert_same_step, with_reference
from reference import ACTIVATIONS
from support import TWO_BY_TWO, random_ids, relative_error

from gpt_mesh import Config
from gpt_mesh.config import model
from gpt_mesh.mesh.shim import tf
from gpt_mesh.model import parameters_of
from gpt_mesh.ops import elementwise


@pytest.mark.parametrize("mesh", [{}, TWO_BY_TWO], ids=["one_device", "two_by_two"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_is_causal_and_its_logits_and_gradients_equal_plain_pytorch(variant, mesh, request):
    if not mesh:
        request.getfixturevalue("compiled_kernels")
    (estimator, reference), ids = with_reference(**VARIANTS[variant], **mesh), random_ids(4, 17)
    logits = estimator.logits(ids[:, :-1])
    assert relative_error(logits, reference.logits(ids[:, :-1]).detach().numpy()) < 1e-5
    assert_same_step(estimator, reference, ids)

    other = estimator.logits(np.where(np.arange(16) < 9, ids[:, :-1], random_ids(4, 16, seed=1)))
    np.testing.assert_allclose(other[:, :9], logits[:, :9], atol=1e-5)
    assert relative_error(other[:, 9:], logits[:, 9:]) > 0.1


@pytest.mark.parametrize(
    ("variant", "mesh"),
    [(variant, {}) for variant in VARIANTS if variant != "gpt2"]
    + [("neo_linear_and_experts", {**TWO_BY_TWO, "layout": "batch:x,experts:x,heads:y,expert_hidden:y"})],
)
def test_cached_sampling_draws_what_plain_pytorch_would(variant, mesh):
    estimator, reference = with_reference(**VARIANTS[variant], **mesh)
    # With a penalty, since an untrained model would otherwise repeat one token.
    samples = estimator.predict(["To", "be or"], temperature=0, repetition_penalty=100, max_new_tokens=10)
    for sample in samples:
        ids = list(sample["prompt"].encode())
        while len(ids) < len(sample["prompt"]) + 10 and ids[-1] != 256:
            logits = reference.logits([ids])[0, -1].detach().numpy()
            logits[ids] = -np.inf
            ids.append(int(logits.argmax()))
        assert sample["ids"] == [token for token in ids[len(sample["prompt"]) :] if token != 256]


@pytest.mark.parametrize("name", model.ACTIVATIONS)
def test_an_activation_and_its_slope_equal_pytorchs(name):
    points = np.linspace(-6, 6, 48, dtype=np.float32)
    x, theirs = tf.constant(points), torch.tensor(points, requires_grad=True)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = elementwise.ACTIVATIONS[name](x)
    expected = ACTIVATIONS[name](theirs)
    expected.sum().backward()
    np.testing.assert_allclose(y, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(tape.gradient(y, x), theirs.grad, atol=1e-5)


@pytest.mark.parametrize("kind", ["global", "local", "linear"])
def test_a_context_of_several_attention_blocks_equals_plain_pytorch(kind):
    shape = {"n_layer": 1, "n_ctx": 600, "train_batch_size": 1, "local_attention_radius": 100}
    assert_same_step(*with_reference(**shape, attention_types=[kind]), random_ids(1, 601))


def test_attention_can_be_kept_within_documents(monkeypatch):
    monkeypatch.setattr("gpt_mesh.ops.attention.linear._CHUNK", 3)
    ids = random_ids(4, 17)
    ids[0, 5] = ids[1, 0] = ids[1, 9] = ids[1, 10] = ids[2, 6] = 256
    assert_same_step(*with_reference(**LINEAR, mask_documents=True, ngram_embeddings=[31, 64]), ids)


def test_micro_batches_with_unequal_counts_give_the_gradient_of_one_batch():
    counted = (np.arange(16) >= np.array([0, 15, 3, 16, 9, 14, 1])[:, None]).astype(np.float32)
    models = with_reference(train_batch_size=7, tokens_per_mb_per_replica=64)
    assert_same_step(*models, random_ids(7, 17), counted)


def test_a_loss_in_several_chunks_is_the_same_loss(monkeypatch):
    monkeypatch.setattr("gpt_mesh.ops.loss._CHUNK_LOGITS", 6000)
    assert_same_step(*with_reference(**NEO, no_weight_tie=True), random_ids(4, 17))


@pytest.mark.parametrize("share", [0.02, 0.4, 1])
@pytest.mark.parametrize("placement", [{}, TWO_BY_TWO | {"layout": "embd:x,vocab:y"}], ids=["one", "2x2"])
def test_a_head_that_sees_only_the_counted_tokens_gives_the_same_step(monkeypatch, placement, share):
    monkeypatch.setattr("gpt_mesh.ops.loss._TILE_LOGITS", 1)
    monkeypatch.setattr("gpt_mesh.ops.loss._CHUNK_LOGITS", 12_000)
    counted = np.float32(np.random.default_rng(0).random((9, 16)) < share)
    models = with_reference(
        **NEO | {"n_layer": 1, "attention_types": None}, **placement, no_weight_tie=True, train_batch_size=9
    )
    assert_same_step(*models, random_ids(9, 17), counted)


def test_gpt2_small_has_exactly_openais_parameters():
    parameters = parameters_of(Config.load("gpt2_small").model)
    assert sum(np.prod(parameter.shape) for parameter in parameters.values()) == 124_439_808
