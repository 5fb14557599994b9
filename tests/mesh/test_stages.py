"""Pipeline stages. They also join the random draws, and the tests of accelerators' forms and of several processes."""

import numpy as np
import pytest
from support import DROPOUT, assert_same_run, metrics_of, random_ids, random_input_fn, small, trained

from gpt_mesh import Estimator, InputError

NUMBERS = {**DROPOUT, "n_layer": 4, "train_batch_size": 6, "log_grads": True}
FOUR = {"device_count": 4, "mesh_shape": "x:4", "layout": "layers:x"}
TWO = {"device_count": 2, "mesh_shape": "x:2", "layout": "layers:x,vocab:x"}


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    return trained(**NUMBERS, **FOUR, model_path=str(tmp_path_factory.mktemp("staged") / "run"))


def test_four_stages_give_the_numbers_of_one_device(one_device, staged):
    plain = one_device.run(NUMBERS)
    assert_same_run(staged, plain)
    for layer in range(4):
        key = f"grad_norm/layer_{layer}/mlp/in/weight"
        np.testing.assert_allclose(metrics_of(staged, key), metrics_of(plain, key), rtol=1e-4)


def test_stages_score_and_sample_as_one_device_does(one_device, staged):
    plain, ids = one_device.run(NUMBERS), random_ids(3, 16)
    np.testing.assert_allclose(staged.logits(ids), plain.logits(ids), atol=1e-4)
    ours, theirs = (run.predict(["To be", "Or"], max_new_tokens=8, temperature=0.05) for run in (staged, plain))
    assert ours == theirs
