"""The masked loss against plain PyTorch, and the entmax loss against its authors' package."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from entmax import entmax_bisect_loss
from model.variants import NEO, with_reference
from support import TWO_BY_TWO, gradients_of, random_ids, relative_error, small

from gpt_mesh import ops
from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.mesh.programs import Devices, Mesh
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.objectives import objective_of
from gpt_mesh.ops.random import key_of

MASK, CLS, EOS = 3, 4, 256
MASKED = {"mlm_training": True, "mlm_mask_id": MASK}
EVERY_KIND = {
    **MASKED,
    "mlm_mask_prob": 0.4,
    "n_layer": 3,
    "attention_types": ["linear", "local", "global"],
    "local_attention_radius": 5,
    "num_mem_kv": 2,
}
SPLIT_SEQUENCE = {**TWO_BY_TWO, "layout": "sequence:x,memory_length:y,vocab:y"}


def masks_of(config, ids, step=1, first=0, weights=None):
    rows = {"ids": ids, "weights": np.ones(ids[:, 1:].shape, np.float32) if weights is None else weights}
    rows = {name: tf.constant(x) for name, x in rows.items()}
    rows = objective_of(config.model).prepare(
        rows | {"sequence_ids": first + tf.range(len(ids))}, tf.constant(key_of(0, step))
    )
    return rows["ids"].numpy(), rows["targets"].numpy(), rows["weights"].numpy() > 0


def test_tokens_are_chosen_hidden_kept_and_replaced_at_berts_rates():
    config = small(
        **MASKED, n_ctx=256, mlm_same_token_prob=0.1, mlm_random_token_prob=0.2, mlm_mask_ignore_ids=[7]
    )
    ids = random_ids(800, 257)
    shown, targets, chosen = masks_of(config, ids)
    np.testing.assert_array_equal(targets, ids[:, :-1])
    np.testing.assert_array_equal(shown[~chosen], targets[~chosen])
    assert set(targets[chosen]) == set(range(257)) - {MASK, 7}
    assert chosen.mean() == pytest.approx(0.15 * 255 / 257, abs=0.003)
    assert (chosen[:, 1:] & chosen[:, :-1]).mean() == pytest.approx(0.15**2, abs=0.002)
    hidden, kept = shown[chosen] == MASK, shown[chosen] == targets[chosen]
    assert (hidden.mean(), kept.mean()) == pytest.approx((0.7, 0.1), abs=0.01)
    assert set(shown[chosen][~hidden & ~kept]) == set(range(257)) - {MASK, 7}

    np.testing.assert_array_equal(masks_of(config, ids[500:], first=500)[0], shown[500:])
    assert (masks_of(config, ids, step=2)[2] & chosen).mean() == pytest.approx(0.15**2, abs=0.002)


def test_a_cls_token_opens_each_row_and_neither_it_nor_padding_is_chosen():
    config, ids = small(**MASKED, mlm_cls_token_id=CLS, mlm_mask_prob=1), 5 + random_ids(3, 17, 200)
    counted = np.float32(np.arange(16) < np.array([16, 6, 0])[:, None])  # Rows of 17, 7 and no ids.
    shown, targets, chosen = masks_of(config, ids, weights=counted)
    assert (shown[:, 0] == CLS).all() and (targets[:, 1:] == ids[:, :15]).all()
    assert [np.flatnonzero(row).tolist() for row in chosen] == [list(range(1, 16)), list(range(1, 8)), []]


def assert_same_step(estimator, reference, ids):
    config = estimator.config
    shown, targets, counted = ids[:, :-1], ids[:, 1:], np.ones(ids[:, 1:].shape, bool)
    if config.mlm_training:
        shown, targets, counted = masks_of(config, ids)
    documents = torch.tensor((targets == EOS).cumsum(1)) if config.mask_documents else None
    logits, targets = (
        reference.logits(shown, documents=documents)[counted],
        torch.tensor(targets[counted]).long(),
    )
    if config.entmax_loss:
        total = loss = entmax_bisect_loss(logits, targets, alpha=1.3).mean()
    else:
        loss = F.cross_entropy(logits, targets)
        total = loss + config.z_loss * logits.logsumexp(-1).square().mean()
    total.backward()
    actual, gradients = gradients_of(estimator, ids)
    assert actual == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(gradients, reference.gradients()) < 1e-5
    for name, expected in reference.gradients().items():
        assert "key/bias" in name or relative_error(gradients[name], expected) < 1e-3, name


@pytest.mark.parametrize(
    "settings",
    [
        {**NEO, "tokens_per_mb_per_replica": 32},
        {"mask_documents": True, "mlm_cls_token_id": CLS, "n_ctx": 48, "num_mem_kv": 0},
        {"mask_documents": True, "mlm_random_token_prob": 0.2, **SPLIT_SEQUENCE},
    ],
    ids=["micro_batches", "documents_in_blocks", "documents_on_a_split_sequence"],
)
def test_the_masked_loss_and_its_gradient_equal_plain_pytorch(monkeypatch, settings):
    monkeypatch.setattr("gpt_mesh.ops.attention.linear._CHUNK", 5)
    monkeypatch.setattr("gpt_mesh.ops.attention.blockwise.CPU_BLOCK", 24)
    estimator, reference = with_reference(**EVERY_KIND | settings)
    ids = random_ids(4, estimator.config.n_ctx + 1, 256)
    ids[0, 5] = ids[1, 1] = ids[1, 9] = ids[1, 10] = ids[2, -4] = EOS
    assert_same_step(estimator, reference, ids)


def test_an_entmax_step_in_chunks_on_a_split_vocabulary_equals_the_entmax_package(monkeypatch):
    monkeypatch.setattr("gpt_mesh.ops.loss._CHUNK_LOGITS", 3000)
    settings = {**NEO, **TWO_BY_TWO, "n_layer": 1, "no_weight_tie": True, "entmax_loss": True}
    assert_same_step(*with_reference(**settings), random_ids(4, 17))


@pytest.mark.parametrize("cap", [None, 8.0])
def test_entmax_is_exact_from_flat_logits_to_one_winner_among_50257(cap):
    rng, spreads = np.random.default_rng(0), np.geomspace(1e-3, 30, 40)
    hidden = np.float32(rng.normal(size=(40, 8)) * spreads[:, None])
    table, weights = np.float32(rng.normal(0, 8**-0.5, (50260, 8))), np.float32(rng.uniform(size=40))
    targets = np.int32(np.where(np.arange(40) % 2, (hidden @ table[:50257].T).argmax(1), np.arange(40)))

    graph = ops.Graph()
    batch, vocab, embd = map(mtf.Dimension, ("batch", "vocab", "embd"), (40, 50260, 8))
    x, matrix = graph.input("x", [batch, embd], tf.float32), graph.input("table", [vocab, embd], tf.float32)
    objective = objective_of(small(objective="entmax").model)
    (losses,), gradients = objective.gradients(graph, ops.Head(x, matrix, None, 50257, cap))
    program = Mesh(
        Devices("CPU", {0: "CPU:0"}, 1, JitMode.OFF if cap else JitMode.KERNELS), Layout()
    ).program(lambda device, _, feeds: graph.lower(device, feeds, None, [losses, *gradients]), {})
    (actual,) = program([{"x": hidden, "table": table, "targets": targets, "weights": weights}])

    theirs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (hidden, table)]
    logits = theirs[0] @ theirs[1][:50257].T
    logits = cap * torch.tanh(logits / cap) if cap else logits
    expected = entmax_bisect_loss(logits, torch.tensor(targets).long(), alpha=1.3, n_iter=32)
    expected.backward(torch.tensor(weights).double())
    np.testing.assert_allclose(actual[0], expected.detach(), rtol=1e-5, atol=1e-5)
    for ours, x in zip(actual[1:], theirs, strict=True):
        assert relative_error(ours.numpy(), x.grad.numpy()) < 1e-5


@pytest.mark.long
@pytest.mark.parametrize("form", ["tpu", "gpus", "gpu"])
def test_both_objectives_in_an_accelerators_form_follow_the_cpu(one_device, as_gpus, form):
    numbers = {**EVERY_KIND, "mlm_random_token_prob": 0.2, "mask_documents": True, "entmax_loss": True}
    one_device.run(numbers)
    if form != "tpu":
        as_gpus()
    one_device.check(
        numbers, {} if form == "gpu" else {**SPLIT_SEQUENCE, "recompute_grad": True, "device": "xla-cpu"}
    )
