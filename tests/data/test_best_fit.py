"""Packing by best fit, and the starts that a row's examples share."""

import collections
import random

import numpy as np
import pytest
from support import TWO_BY_TWO, XLA, assert_same_run, metrics_of, perturbed, small
from vocabularies import write_records

from gpt_mesh import Estimator
from gpt_mesh.data import open_corpus

SYSTEMS = ["Answer in one word. ", "Answer in many words, and politely. ", ""]


def pairs(count, systems, seed=0):
    rng = random.Random(seed)

    def text(most):
        return "".join(rng.choices("abcdefgh", k=rng.randint(1, most)))

    return [{"prompt": rng.choice(systems) + text(20), "completion": text(30)} for _ in range(count)]


def rows_of(path, n_ctx, **options):
    corpus = open_corpus(path, path, tokenizer="bytes", n_ctx=n_ctx, **options)
    return next(corpus.batches(0, corpus.sequences_per_epoch, n_vocab=257))


def lessons(batch):
    """Each target that counts, with all that it sees."""
    found = collections.Counter()
    for row, (ids, weights) in enumerate(zip(batch["ids"].tolist(), batch["weights"], strict=True)):
        text = []
        for place, weight in enumerate(weights):
            if batch["firsts"][row, place]:
                text = ids[: batch["shared"][row, place]] if "shared" in batch else []
            text.append(ids[place])
            if weight:
                found[(*text, ids[place + 1])] += 1
    return found


@pytest.mark.parametrize("n_ctx", [24, 64, 200])
@pytest.mark.parametrize("systems", [SYSTEMS[:1], SYSTEMS, SYSTEMS[2:]], ids=["one", "mixed", "none"])
def test_every_target_counts_once_after_the_ids_that_it_has_alone(monkeypatch, systems, n_ctx):
    monkeypatch.setattr("gpt_mesh.data.packing._POOL_TOKENS", 1)
    path = write_records("a.jsonl", pairs(400, systems))
    assert lessons(rows_of(path, n_ctx)) == lessons(rows_of(path, n_ctx, packed=False))


def test_best_fit_leaves_little_padding_and_a_shared_start_is_read_once_a_row():
    records = pairs(300, SYSTEMS[:1])
    path, tokens = (
        write_records("a.jsonl", records),
        sum(len(x["prompt"] + x["completion"]) + 1 for x in records),
    )
    in_order, fitted, shared = (
        len(rows_of(path, 128, **options)["ids"])
        for options in ({"shuffle": False}, {"share_prefixes": False}, {})
    )
    assert tokens / 129 <= fitted < 1.08 * tokens / 129 < 0.95 * in_order
    assert shared < 1.08 * (tokens - 300 * len(SYSTEMS[0])) / (129 - len(SYSTEMS[0]))


WINDOW = {"architecture": "gpt_neo", "attention_types": ["local"], "local_attention_radius": 12}
DELTA = {"architecture": "qwen3_5", "n_layer": 2, "attention_types": ["delta", "global"]}
STAGES = {"n_layer": 2, "device_count": 2, "mesh_shape": "x:2", "layout": "layers:x"}


@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "llama", "ngram_embeddings": [31, 64], **TWO_BY_TWO, **XLA},
        {**WINDOW, "device_count": 2, "mesh_shape": "x:2", "layout": "sequence:x"},
        pytest.param(DELTA, marks=pytest.mark.long),
        pytest.param(STAGES, marks=pytest.mark.long),
    ],
    ids=["llama", "window", "delta", "stages"],
)
def test_examples_that_share_their_start_train_as_they_do_alone(settings):
    path = write_records("a.jsonl", pairs(12, SYSTEMS[:1]))
    batch = rows_of(path, 128)
    assert np.count_nonzero(batch["shared"]) == 12 - len(batch["ids"])

    def run(**keys):
        config = small(datasets=path, eval_datasets=path, eval_steps=0, n_ctx=128, **settings | keys)
        return perturbed(Estimator(config)).train()

    shared, alone = run(train_batch_size=len(batch["ids"])), run(train_batch_size=12, pack_examples=False)
    assert metrics_of(shared, "loss")[0] > metrics_of(shared, "loss")[-1]
    assert_same_run(shared, alone)
