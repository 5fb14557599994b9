"""The chance that each token has under each option, against transformers and against entmax's definition."""

import numpy as np
import pytest
import torch
import transformers

from gpt_mesh.mesh import jit
from gpt_mesh.mesh.shim import tf
from gpt_mesh.sampling.choose import Chooser, Numbers, key_of
from gpt_mesh.sampling.options import SamplingOptions

LOGITS = np.array([2.0, -0.5, 1.2, 0.3, -6.0, 1.7, -1.0, 0.8, -9.0, 0.0], np.float32)
SEEN = [0, 1, 7]
DRAWS = 40_000


def frequencies(across="samples", **values):
    options, counter = SamplingOptions.of(values), np.arange(DRAWS, dtype=np.int32)
    keys = {"samples": (key_of(0, n) for n in counter), "seeds": (key_of(n, 0) for n in counter)}
    drawn = Chooser(tf.constant([Numbers.of(options)] * DRAWS, tf.float32)).choose(
        tf.tile([LOGITS], [DRAWS, 1]),
        np.isin(range(len(LOGITS)), SEEN)[None],
        tf.constant(np.array(list(keys.get(across, [key_of(0, 0)] * DRAWS)), np.int32)),
        tf.constant(counter * (across == "positions")),
    )
    return np.bincount(drawn, minlength=len(LOGITS)) / DRAWS


def assert_drawn_from(actual, expected):
    assert (np.abs(actual - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / DRAWS) + 2 / DRAWS).all()
    assert not actual[expected == 0].any()


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.7},
        {"repetition_penalty": 2.0},
        {"repetition_penalty": 1.5, "temperature": 2.0, "top_k": 6, "top_p": 0.8},
    ],
    ids=str,
)
def test_tokens_are_drawn_with_the_chances_that_transformers_gives_them(values):
    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    logits = torch.tensor(LOGITS)[None]
    for key, value in values.items():
        logits = steps[key](value)(torch.tensor([SEEN]), logits)
    assert_drawn_from(frequencies(**values), torch.softmax(logits[0].double(), 0).numpy())


@pytest.mark.parametrize("across", ["samples", "seeds", "positions"])
def test_seeds_samples_and_positions_each_draw_afresh(across):
    assert_drawn_from(frequencies(across), torch.softmax(torch.tensor(LOGITS).double(), 0).numpy())


def test_entmax_maximizes_the_score_plus_tsallis_entropy():
    chances = np.full(len(LOGITS), 1 / len(LOGITS))
    for _ in range(5000):  # Mirror ascent on sum(p * logits) + sum(p - p**1.3) / (1.3 * 0.3).
        chances *= np.exp(0.5 * (LOGITS - chances**0.3 / 0.3))
        chances /= chances.sum()
    actual = frequencies(entmax=True)
    assert_drawn_from(actual, chances)
    assert actual[4] == actual[8] == 0


def test_the_extremes_are_greedy_or_no_limit():
    for values in {"temperature": 0}, {"top_p": 0}, {"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-30}:
        assert frequencies(**values)[0] == 1, values
    for values in {"top_k": 1000}, {"top_k": 0}, {"top_p": 1}:
        np.testing.assert_array_equal(frequencies(**values), frequencies())


def test_an_accelerator_keeps_the_same_top_k_for_any_k_and_with_ties():
    logits = np.float32([2.0, 1.0, 1.0, 0.999999, 0.5, 0.5, 0.0, -1e30])
    keys = np.array([key_of(0, n) for n in range(500)], np.int32)

    @tf.function(jit_compile=True, autograph=False)
    def drawn(numbers):
        with jit.targeting(jit.JitMode.WHOLE):
            return Chooser(numbers).choose(
                np.tile(logits - 2, [500, 1]), False, keys, tf.zeros([500], tf.int32)
            )

    for k, kept in {2: 3, 3: 3, 4: 4, 5: 6, 7: 7}.items():
        assert set(drawn(tf.constant([Numbers(1, 1, 1, k)] * 500, tf.float32)).numpy()) == set(range(kept)), k
