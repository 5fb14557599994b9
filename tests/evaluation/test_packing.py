"""Scoring texts that share rows."""

import numpy as np
import pytest
import torch
from reference import Reference
from support import perturbed, random_ids, small, weights_of

from gpt_mesh import Estimator
from gpt_mesh.data import bins


def test_each_text_gets_a_place_of_its_own_and_little_is_padding():
    lengths = [*np.random.default_rng(0).integers(20, 120, 1000), 256, 300]
    rows = bins.pack(lengths, 256)
    assert sorted((x.text, x.stop - x.start) for row in rows for x in row) == list(enumerate(lengths))
    assert all([x.start for x in row] == [0] + [x.stop for x in row[:-1]] for row in rows)
    assert [bins.used(row) for row in rows if bins.used(row) > 256] == [300]
    assert sum(lengths) > 0.97 * 256 * len(rows)


@pytest.mark.parametrize(
    "settings",
    [
        {"device_count": 4, "mesh_shape": "x:2,y:2", "layout": "batch:x,sequence:y"},
        {"architecture": "llama", "device_count": 4, "mesh_shape": "x:2,y:2", "layout": "embd:x,vocab:y"},
    ],
    ids=lambda settings: settings["layout"],
)
def test_a_packed_text_scores_as_it_does_alone(settings):
    estimator = perturbed(Estimator(small(**settings)))
    reference, counts = Reference(estimator.config, weights_of(estimator)), [1, 16, 2, 1, 5, 3, 1]
    texts = [random_ids(1, n, seed=n)[0].tolist() for n in (2, 17, 5, 9, 6, 7, 3)]
    results = sorted(estimator.model.scorer.score_ends(texts, counts), key=lambda result: result[0])
    for (_, losses, _), text, count in zip(results, texts, counts, strict=True):
        logs = torch.log_softmax(reference.logits([text[:-1]])[0, -count:], -1).detach().numpy()
        np.testing.assert_allclose(losses, -logs[range(count), text[-count:]], atol=1e-4)
