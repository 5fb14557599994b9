"""A stored model that is only sampled or evaluated holds its matrices once, in the form that it multiplies by."""

from pathlib import Path

import numpy as np
import pytest
from reference import Reference
from support import TWO_BY_TWO, perturbed, random_ids, small, weights_of

from gpt_mesh import Estimator
from gpt_mesh.mesh import variables
from gpt_mesh.placement import served

IDS = random_ids(2, 16)


@pytest.fixture
def original(monkeypatch):
    monkeypatch.setattr(served, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(variables, "_BLOCK_ELEMENTS", 100)
    estimator = perturbed(Estimator(small(n_layer=2)), std=0.3)
    estimator.export("stored")
    return estimator


def held(estimator, name):
    return estimator.model.placed.weights[name].slices[0]


def test_transposed_matrices_give_the_same_weights_and_logits_in_a_loop_on_a_mesh(original):
    loaded = Estimator.load("stored", **TWO_BY_TWO, shard_state="all", scan_layers=True, precision="float32")
    np.testing.assert_equal(weights_of(loaded), weights_of(original))
    assert held(loaded, "layers_0/mlp/in/weight").shape == (2, 128 // 4, 32)
    expected = Reference(original.config, weights_of(original)).logits(IDS.tolist()).detach()
    np.testing.assert_allclose(loaded.logits(IDS), expected, atol=1e-4)


def test_matrices_in_16_bits_change_neither_the_logits_nor_an_export(original, monkeypatch):
    loaded = Estimator.load("stored", precision="bfloat16")
    logits = loaded.logits(IDS)
    assert held(loaded, "layer_0/mlp/in/weight").dtype == "bfloat16"
    assert held(loaded, "token_embedding").dtype == "float32"  # Its rows join the residual stream unrounded.
    loaded.export("again")
    assert Path("again/model.safetensors").read_bytes() == Path("stored/model.safetensors").read_bytes()
    monkeypatch.setattr(served, "LEAST_ELEMENTS", 1 << 30)
    expected = Estimator.load("stored", precision="bfloat16").logits(IDS)
    assert np.linalg.norm(logits - expected) < 0.01 * np.linalg.norm(expected)
