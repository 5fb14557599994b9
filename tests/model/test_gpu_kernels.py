"""The operations that only GPUs use, compiled by XLA for a CPU."""

import numpy as np
import pytest
import torch
from reference import Reference
from support import gradients_of, perturbed, random_ids, relative_error, small, weights_of

from gpt_mesh import Estimator
from gpt_mesh.mesh.shim import tf
from gpt_mesh.ops import gpu_kernels, scatter

MODELS = {
    "gpt2": ({}, 1e-5),
    "grouped_llama": ({"architecture": "llama", "n_kv_head": 2, "qk_norm": True}, 1e-5),
    "gpt2_bfloat16": ({"precision": "bfloat16"}, 0.02),
    "loop": ({"scan_layers": True, "n_layer": 3}, 1e-5),
    "llama_loop_bfloat16": ({"architecture": "llama", "scan_layers": True, "precision": "bfloat16"}, 0.02),
    "scale_norm": ({"architecture": "gpt_neo", "scalenorm": True, "no_weight_tie": True, "z_loss": 0}, 1e-5),
}


@pytest.mark.parametrize("name", [*list(MODELS)[:-1], pytest.param("scale_norm", marks=pytest.mark.long)])
def test_the_loss_and_every_gradient_equal_pytorchs(as_gpus, name):
    as_gpus()
    settings, tolerance = MODELS[name]
    estimator, ids = perturbed(Estimator(small(**settings))), random_ids(4, 17)
    reference = Reference(estimator.config, weights_of(estimator))
    loss, gradients = gradients_of(estimator, ids)
    assert loss == pytest.approx(reference.backward(ids), rel=tolerance)
    for key, expected in reference.gradients().items():
        if "key/bias" not in key:  # It has no true gradient.
            assert relative_error(gradients[key], expected) < 3 * tolerance, key


def test_the_residual_stream_is_still_float32_after_it_is_stored_in_halves():
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    tie, special = bits & 0xFFFF == 0x8000, np.float32([0, -0.0, np.inf, -np.inf, np.finfo("float32").max])
    values = np.concatenate([bits[~tie].view(np.float32), special])
    values = values[
        ~(np.abs(values) < np.finfo("float32").tiny) | (values == 0)
    ]  # XLA flushes those to zero.
    run = tf.function(gpu_kernels.stored_in_halves, jit_compile=True, autograph=False)
    whole, rounded = run(values)
    np.testing.assert_array_equal(whole, values)
    np.testing.assert_array_equal(tf.cast(rounded, tf.float32), torch.tensor(values).bfloat16().float())
    ties = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8])
    np.testing.assert_array_max_ulp(run(ties)[0].numpy(), ties, 1)


@pytest.mark.parametrize("count", [5, 300])
def test_a_segment_sum_is_exact_in_any_order_and_shows_what_is_not_finite(count):
    rng, add = np.random.default_rng(0), tf.function(scatter.segment_sum, jit_compile=True, autograph=False)
    values = np.float32(rng.normal(size=(200, 3)) * 10.0 ** rng.integers(-12, -8, (200, 1)))
    segments, order = np.int32(rng.zipf(1.5, 200) % count), rng.permutation(200)
    expected = np.zeros((count, 3))
    np.add.at(expected, segments, values)
    np.testing.assert_allclose(add(values, segments, count), expected, rtol=1e-6)
    np.testing.assert_array_equal(add(values[order], segments[order], count), add(values, segments, count))
    for fault in np.nan, np.inf:
        values[7, 1] = fault
        assert not np.isfinite(add(values, segments, count)[segments[7], 1])


@pytest.mark.parametrize(("add", "expected"), [(True, [[31], [2], [13]]), (False, [[30], [2], [10]])])
def test_a_unique_scatter_drops_the_rows_past_the_end(add, expected):
    operands = map(tf.constant, ([[1.0], [2.0], [3.0]], [2, 3, 0], [[10.0], [20.0], [30.0]]))
    run = tf.function(scatter.scatter_unique, jit_compile=True, autograph=False)
    assert run(*operands, add).numpy().tolist() == expected
