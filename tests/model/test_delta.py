"""The gated delta rule in packed rows, after shared prompts and in the engine, against transformers."""

import itertools

import numpy as np
import pytest
import torch
from checkpoint.test_hugging_face import logits_of, saved
from support import TWO_BY_TWO, XLA, gradients_of, random_ids, relative_error

from gpt_mesh import Estimator
from gpt_mesh.checkpoint import lookup
from gpt_mesh.data.groups import Group, Reply, packed
from gpt_mesh.export.weights import reader_of
from gpt_mesh.mesh.shim import tf
from gpt_mesh.ops.attention import delta
from gpt_mesh.sampling import reader

STAGES = {"device_count": 2, "mesh_shape": "x:2", "layout": "layers:x"}


@pytest.fixture
def model(monkeypatch):
    """Its decay is slow, so that a leak from far back would show."""
    monkeypatch.setattr(delta, "CHUNK", 7)
    model = saved("qwen3_5", config={"max_position_embeddings": 128, "num_hidden_layers": 4})
    for layer in model.model.layers[::2]:
        layer.linear_attn.A_log.data = torch.randn(6) - 3
    model.save_pretrained("theirs")
    return model


def assert_same_gradients(estimator, model, texts, ids, counted, **columns):
    """Each text is its ids, and how many of the last count."""
    total = 0
    for text, count in texts:
        text = torch.tensor(text).long()
        logits = model(text[None, :-1]).logits[0]
        total += torch.nn.functional.cross_entropy(logits[-count:], text[-count:], reduction="sum")
    (expected := total / sum(count for _, count in texts)).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained("gradients")
    read, (loss, gradients) = (
        reader_of(lookup.open_model("gradients")),
        gradients_of(estimator, ids, counted, **columns),
    )
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, gradient in gradients.items():
        assert relative_error(gradient, read(name, gradient.shape)) < 1e-4, name


@pytest.mark.parametrize(
    "placement", [{}, XLA | TWO_BY_TWO | {"layout": "sequence:x,heads:y", "scan_layers": True}]
)
def test_packed_examples_see_nothing_of_one_another(model, placement):
    ids, firsts, texts = random_ids(2, 41), np.zeros((2, 41), bool), []
    for row, cuts in enumerate([[0, 2, 7, 9, 30, 41], [0, 14, 41]]):
        firsts[row, cuts[:-1]] = True
        texts += [(ids[row, a:b], b - a - 1) for a, b in itertools.pairwise(cuts)]
    estimator = Estimator.load("theirs", n_ctx=40, train_batch_size=2, pack_examples=True, **placement)
    assert_same_gradients(estimator, model, texts, ids, np.float32(~firsts[:, 1:]), firsts=firsts[:, :-1])


@pytest.mark.parametrize(
    "lengths", [[(10, [2, 9, 1, 6]), (2, [3, 3])], [(3, [20, 2]), (8, [1, 1, 8]), (1, [2, 2])]]
)
def test_each_reply_goes_on_from_the_prompt_that_it_shares(model, lengths):
    rng = np.random.default_rng(0)
    groups = [
        Group(rng.integers(0, 256, prompt), [Reply(rng.integers(0, 256, n), {"weights": 1}) for n in replies])
        for prompt, replies in lengths
    ]
    batch = packed(groups, 60, [])
    texts = [([*group.prompt, *reply.ids], len(reply.ids)) for group in groups for reply in group.replies]
    # A reward's gradient is that of the cross-entropy, times the advantage.
    estimator = Estimator.load("theirs", n_ctx=60, reward="exact", train_batch_size=1, rollouts=2)
    batch = {name: np.concatenate([x, 0 * x]).astype(x.dtype) for name, x in batch.items()}
    ids, counted = batch.pop("ids"), batch.pop("weights")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "gpt_mesh.objectives.reward.Reward.function",
            lambda self, logprobs, columns: [-logprobs, tf.zeros_like(logprobs)],
        )
        assert_same_gradients(
            estimator, model, texts, ids, counted, **batch, advantage=counted, drawn=counted
        )


def assert_greedy(model, prompt, result):
    logits = logits_of(model, [prompt + result["ids"]])[0, len(prompt) - 1 : -1]
    best = torch.log_softmax(torch.tensor(logits), -1).max(-1)
    assert result["ids"] == best.indices.tolist() != []
    np.testing.assert_allclose(result["logprobs"], best.values, atol=1e-4)


@pytest.mark.parametrize(
    "placement",
    [{"scan_layers": True}, STAGES, XLA | TWO_BY_TWO, pytest.param(XLA | STAGES, marks=pytest.mark.long)],
    ids=["loop", "stages", "xla", "xla stages"],
)
def test_rows_that_come_and_go_keep_their_own_states(model, placement):
    start = random_ids(1, 50, 256)[0].tolist()
    prompts = [[7], start, [*start[:40], 3, 4], start[:3], start]
    own = (estimator := Estimator.load("theirs", predict_batch_size=2, **placement)).model
    options = [
        estimator.sampling_options({"temperature": 0, "logprobs": True, "max_new_tokens": n})
        for n in (40, 3, 9, 1, 5)
    ]
    samples = [
        own.samples_of(own.continuations.prompts.of(x), one)[0]
        for x, one in zip(prompts, options, strict=True)
    ]
    for prompt, result in zip(prompts, own.drawn(samples), strict=True):
        assert_greedy(model, prompt, result)


def test_a_chat_goes_on_from_its_state_and_an_edited_one_is_read_afresh(model, monkeypatch):
    estimator, passes, run = Estimator.load("theirs", chat_template="chatml"), [], reader.Reader.run
    monkeypatch.setattr(
        reader.Reader, "run", lambda self, f, *rest: passes.append(f.__name__) or run(self, f, *rest)
    )
    own, options = (
        estimator.model,
        estimator.sampling_options({"temperature": 0, "logprobs": True, "max_new_tokens": 4}),
    )

    def reply_to(ids):
        passes.clear()
        (sample,) = own.samples_of(own.continuations.prompts.of_ids(ids, True), options)
        sample.is_kept = True
        assert_greedy(model, ids, result := own.drawn([sample])[0])
        return ids + result["ids"]

    history = reply_to(random_ids(1, 50, 256)[0].tolist())
    history = reply_to(history + list(range(1, 38)))
    assert "prefill" not in passes and passes.count("read_on") == 2
    reply_to([*history[:-9], 1])
    assert "prefill" in passes


def test_a_saved_model_generates_from_its_state(model):
    (estimator := Estimator.load("theirs", n_ctx=16)).export("served", "saved_model")
    (expected,) = estimator.predict([[5, 6, 7]], temperature=0, max_new_tokens=8, logprobs=True)
    assert_greedy(model, [5, 6, 7], expected)
    served = tf.saved_model.load("served")
    assert served.generate([[5, 6, 7]], 8, 0.0)["ids"].numpy().tolist() == [expected["ids"]]
