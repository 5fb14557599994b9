"""Held-out loss, against the PyTorch reference reading the same windows."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import Reference
from support import TWO_BY_TWO, perturbed, random_ids, small, weights_of

from gpt_mesh import Estimator, InputError
from gpt_mesh.mesh.shim import tf
from gpt_mesh.tokenizer import load_tokenizer

TEXT = "Größe zählt: 五 bytes are not five letters. " * 3 + "The end"


def expected_losses(estimator, ids, stride=16):
    """Token by token, each in the first window that holds it."""
    reference, losses = Reference(estimator.config, weights_of(estimator)), {}
    starts = range(0, len(ids) - 1, stride)
    logs = torch.log_softmax(reference.logits([(ids[start:] + [0] * 16)[:16] for start in starts]), -1)
    for start, window in zip(starts, logs.detach().numpy(), strict=True):
        for target, row in zip(range(start + 1, len(ids)), window, strict=False):
            losses.setdefault(target, -row[ids[target]])
    return np.array(list(losses.values()))


@pytest.fixture
def text():
    Path("text.txt").write_text(TEXT, "utf-8")
    return "text.txt"


@pytest.mark.parametrize(
    "settings", [{"eval_batch_size": 1}, {"eval_batch_size": 4}, {"eval_batch_size": 7, **TWO_BY_TWO}]
)
def test_every_token_counts_once_at_any_batch_size(text, settings):
    estimator = perturbed(Estimator(small(eval_datasets=text, **settings)))
    losses, result = expected_losses(estimator, [*TEXT.encode(), 256]), estimator.evaluate()
    assert (result["task"], result["tokens"]) == ("loss", len(TEXT.encode()))
    assert result["loss"] == pytest.approx(losses.mean(), abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(losses.mean()), rel=1e-5)
    assert result["protocol"] == "disjoint windows of 16 tokens"


def test_a_sliding_window_scores_each_token_once_with_more_context(text):
    estimator = perturbed(Estimator(small()))
    for stride in 1, 5, 16:
        losses = expected_losses(estimator, [*TEXT.encode(), 256], stride)
        result = estimator.evaluate(data=text, stride=stride)
        assert (result["tokens"], result["loss"]) == (len(losses), pytest.approx(losses.mean(), abs=1e-5))
    result = estimator.evaluate(data=text, stride=5, limit=3)
    assert result["loss"] == pytest.approx(
        expected_losses(estimator, list(TEXT.encode())[:27], 5).mean(), abs=1e-5
    )
    assert "slide by 5" in result["protocol"]


def test_bits_per_byte_counts_the_real_bytes_of_the_scored_tokens(text):
    estimator = Estimator(small(tokenizer="gpt2", n_vocab=None))
    result = estimator.evaluate(data=text)
    assert result["tokens"] == len(load_tokenizer("gpt2").encode(TEXT)) < len(TEXT)
    scored_bytes = len(TEXT.encode()) - len("Gr")  # Nothing predicts the first token.
    assert result["bits_per_byte"] == pytest.approx(
        result["loss"] * result["tokens"] / math.log(2) / scored_bytes
    )


def test_an_input_fn_is_scored_whole_or_for_some_steps_even_without_a_tokenizer():
    estimator, ids = perturbed(Estimator(small(tokenizer=None, eval_batch_size=4))), random_ids(6, 17)
    losses = np.array([expected_losses(estimator, row.tolist()) for row in ids])
    for steps, rows in (None, 6), (1, 4):
        result = estimator.evaluate(lambda _: tf.data.Dataset.from_tensor_slices(ids), steps)
        assert (result["tokens"], result["bits_per_byte"]) == (rows * 16, None)
        assert result["loss"] == pytest.approx(losses[:rows].mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({}, "no held-out data"),
        ({"task": "lambda"}, 'Did you mean "lambada"'),
        ({"data": "text.txt", "stride": 17}, "stride: 17 would skip tokens"),
        ({"data": "text.txt", "limit": 0}, "limit: must be at least 1"),
        ({"task": "lambada", "stride": 4}, "stride: applies to the task loss"),
        ({"task": "hellaswag"}, "hellaswag_val.jsonl with --data"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(text, asked, message):
    with pytest.raises(InputError, match=message):
        Estimator(small()).evaluate(**asked)


def test_of_pairs_only_the_completion_and_its_end_are_scored():
    Path("pair.jsonl").write_text(json.dumps({"prompt": "ab?", "completion": "yes"}))
    estimator = perturbed(Estimator(small()))
    result, losses = estimator.evaluate(data="pair.jsonl"), expected_losses(estimator, [*b"ab?yes", 256])
    assert (result["tokens"], result["loss"]) == (4, pytest.approx(losses[-4:].mean(), abs=1e-5))


@pytest.fixture
def sources():
    """Two folders, each with a short training text, and the ids of their validation files."""
    texts = {"a": "abc " * 200, "b": "".join(f"{number} " for number in range(100, 180))}
    for name, text in texts.items():
        Path(name).mkdir()
        Path(name, "train.txt").write_text("x" * {"a": 99, "b": 299}[name])
        Path(name, "validation.txt").write_text(text)
    return {name: [*text.encode(), 256] for name, text in texts.items()}


def test_each_source_counts_by_its_weight_and_has_a_loss_of_its_own(sources):
    estimator = perturbed(Estimator(small(datasets=[["a", 0.1], ["b", 0.9]], eval_batch_size=5)))
    a, b = (expected_losses(estimator, ids) for ids in sources.values())
    # `b` has 20 windows, and `a` takes over what it leaves. Even the lightest source is read.
    for asked, of_a, of_b in (
        ({}, 50, 20),
        ({"steps": 2}, 1, 9),
        ({"limit": 30}, 10, 20),
        ({"limit": 4}, 1, 4),
    ):
        result, expected = (
            estimator.evaluate(**asked),
            {"a": a[: 16 * of_a].mean(), "b": b[: 16 * of_b].mean()},
        )
        assert result["tokens"] == 16 * (of_a + of_b)
        assert result["sources"] == pytest.approx(expected, abs=1e-5)
        assert result["loss"] == pytest.approx(0.1 * expected["a"] + 0.9 * expected["b"], abs=1e-5)
    assert "sources" not in estimator.evaluate(data="a")


@pytest.mark.parametrize(
    ("keys", "share"),
    [
        ({"datasets": ["a", "b"]}, 99 / (99 + 299)),  # As training reads them.
        ({"eval_datasets": ["a", "b"]}, 800 / (800 + 320)),  # As one text.
        ({"eval_datasets": [["a", 1], ["b", 4]]}, 0.2),
    ],
)
def test_lists_of_sources_are_shared_out_too(sources, keys, share):
    estimator = perturbed(Estimator(small(**keys)))
    a, b = (expected_losses(estimator, ids) for ids in sources.values())
    assert estimator.evaluate()["loss"] == pytest.approx(share * a.mean() + (1 - share) * b.mean(), abs=1e-5)
    of_a = round(12 * share)
    assert estimator.evaluate(limit=12)["sources"] == pytest.approx(
        {"a": a[: 16 * of_a].mean(), "b": b[: 16 * (12 - of_a)].mean()}, abs=1e-5
    )
