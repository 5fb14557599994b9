"""Rows that come and go, and texts that are not read twice, against a reference that has no cache."""

import functools
import random

import numpy as np
import pytest
import torch
from reference import Reference
from support import TWO_BY_TWO, XLA, perturbed, random_input_fn, small, weights_of
from vocabularies import turns

from gpt_mesh import Estimator
from gpt_mesh.sampling import engine, reader
from gpt_mesh.sampling.reader import Reader

LLAMA = {"architecture": "llama", "n_kv_head": 2, "n_layer": 2, "n_ctx": 128, "chat_template": "chatml"}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 5, "seed": 1},
    {"top_p": 0.6, "logprobs": True},
    {"temperature": 0, "repetition_penalty": 3.0, "logprobs": True},
    {"entmax": True, "seed": 2},
    {"stop": ["a", "e", "i", "o", "u"]},
]


@functools.cache
def model(**settings):
    return perturbed(Estimator(small(**LLAMA | settings)), std=0.3)


def samples_of(estimator, prompt, **options):
    own = estimator.model
    return own.samples_of(own.continuations.prompts.of(prompt), estimator.sampling_options(options))


def assert_follows_the_reference(estimator, prompt, result):
    """For a greedy result with log-probabilities."""
    ids = estimator.tokenizer.encode(prompt)
    logits = Reference(estimator.config, weights_of(estimator)).logits([ids + result["ids"]])
    expected = torch.log_softmax(logits[0, len(ids) - 1 : -1], -1).max(-1)
    assert result["ids"] == expected.indices.tolist() != []
    np.testing.assert_allclose(result["logprobs"], expected.values.detach(), atol=2e-4)


@pytest.fixture
def passes(monkeypatch):
    """For each program that the test runs, its name and the first device's inputs."""
    found, run = [], Reader.run

    def recorded(self, function, inputs, *rest):
        found.append((function.__name__, {key: x for key, x in inputs[0].items() if key != "cache"}))
        return run(self, function, inputs, *rest)

    monkeypatch.setattr(Reader, "run", recorded)
    return found


def tokens_read(passes):
    return sum(np.count_nonzero(inputs["ids"]) for _, inputs in passes if "ids" in inputs)


@pytest.mark.parametrize(
    "placement", [{}, TWO_BY_TWO, XLA | {"device_count": 2, "layout": "batch:x"}], ids=["one", "2x2", "xla"]
)
def test_samples_that_come_go_and_are_cancelled_each_get_what_they_get_alone(placement, monkeypatch):
    rng, options = random.Random(0), OPTIONS[:3] if placement.get("device") else OPTIONS
    jobs = [
        ("Once upon a time, " * rng.choice([0, 3]) + "ab"[: n % 3] * n, options[n % len(options)])
        for n in range(12)
    ]
    jobs = [(prompt, given | {"max_new_tokens": rng.choice([0, 3, 9, 40])}) for prompt, given in jobs]
    alone = [model().predict(prompt, **given)[0] for prompt, given in jobs]
    monkeypatch.setattr(engine, "_AHEAD", 8)  # So that the cache grows.
    monkeypatch.setattr(engine, "_SHRINK_FLOPS", 1e11 * bool(placement))  # And shrinks.
    monkeypatch.setattr(reader, "ACCELERATOR_CHUNK", 32)
    estimator = model(predict_batch_size=4, **placement)
    samples, own = (
        [samples_of(estimator, prompt, **given)[0] for prompt, given in jobs],
        estimator.model.engine,
    )
    (quitter,) = samples_of(estimator, "a", temperature=0, max_new_tokens=100)
    own.submit(quitter)
    for index, sample in enumerate(samples):
        own.submit(sample)
        quitter.is_cancelled = index > 6
        if index % 2:
            own.step(2)
    while own.is_busy:
        own.step()
    assert 0 < len(quitter.ids) <= 6
    for sample, expected in zip(samples, alone, strict=True):
        actual = sample.result()
        assert actual.pop("logprobs", []) == pytest.approx(expected.pop("logprobs", []), abs=1e-4)
        assert actual == expected
    assert {result["finish_reason"] for result in alone} >= {"length", *["stop"] * (options == OPTIONS)}


def test_a_row_that_ends_makes_room_at_once():
    estimator = model(predict_batch_size=2)
    samples = [samples_of(estimator, "a", temperature=0, max_new_tokens=n)[0] for n in (20, 3, 3, 3)]
    ends = [len(samples[0].ids) for one in estimator.model.engine.run(samples) if not one.remaining]
    assert ends == [3, 6, 20, 20]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scan_layers": True, "ngram_embeddings": (31,), "mask_documents": True, "restart_positions": True},
        {
            "architecture": "gpt_neo",
            "n_kv_head": None,
            "attention_types": ("linear", "local"),
            "local_attention_radius": 40,
        },
    ],
    ids=["rotary", "n-grams in a loop", "linear and local"],
)
def test_prompts_read_what_they_have_in_common_once(settings, passes):
    estimator, shots = model(**settings), "1 + 1 = 2. " * 8
    prompts = [f"{shots}{n} + 1 =" for n in range(3)]
    results = estimator.predict(prompts, temperature=0, max_new_tokens=4, num_samples=2, logprobs=True)
    assert tokens_read(passes) == len(shots) + 3 * len("0 + 1 ")
    for result in results:
        assert_follows_the_reference(estimator, result["prompt"], result)


def test_a_chat_does_not_read_its_history_again_even_after_another(passes):
    estimator, options = model(), {"temperature": 0, "max_new_tokens": 3, "logprobs": True}
    first = "Tell me of the longest river."
    estimator.predict([turns(first)], **options)
    estimator.predict([turns("What is there in Norway?")], **options)
    passes.clear()
    (result,) = estimator.predict([chat := turns(first, "", "Eh?")], **options)
    assert "prefill" not in dict(passes) and tokens_read(passes) <= 2 * reader.CPU_CHUNK
    assert_follows_the_reference(estimator, chat, result)


def test_finished_chats_take_a_bounded_room(monkeypatch):
    monkeypatch.setattr(reader, "KEPT_TOKENS", 200)
    for n in range(6):
        model().predict([turns(f"{n} " * 10)], max_new_tokens=1)
    assert [store.length for store in model().model.engine._reader.kept] == [64] * 3


def test_keys_of_earlier_weights_are_never_used():
    estimator, chat = Estimator(small(**LLAMA)), turns("Tell me of the longest river in the world.")
    for steps in 1, 3:
        estimator.train(random_input_fn, max_steps=steps)
        (result,) = estimator.predict([chat], temperature=0, max_new_tokens=3, logprobs=True)
        assert_follows_the_reference(estimator, chat, result)


def test_a_model_without_attention_samples():
    estimator = model(attention_types=("none", "none"), predict_batch_size=2)
    for result in estimator.predict(["a", "bc", "a"], temperature=0, max_new_tokens=3, logprobs=True):
        assert_follows_the_reference(estimator, result["prompt"], result)
