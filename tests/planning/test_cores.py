"""Parts of a batch side by side, and the forms that bfloat16 takes on a CPU."""

import os
from dataclasses import replace

import numpy as np
import pytest
from support import gradients_of, perturbed, random_ids, relative_error, small

from gpt_mesh import Config, Estimator, runtime
from gpt_mesh.planning.cores import concurrent_micro_batches, dedicate_process
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import make_plan
from gpt_mesh.step.graph import Batching


def pretend(monkeypatch, cores=2, amx=True):
    monkeypatch.setattr(runtime, "cores", lambda: cores)
    monkeypatch.setattr(runtime, "has_amx", lambda: amx)


@pytest.mark.parametrize(
    ("machine", "settings", "count"),
    [
        ({}, {}, 2),
        ({}, {"train_batch_size": 2, "n_ctx": 1024}, 2),
        ({"cores": 4}, {"train_batch_size": 8}, 4),
        ({"amx": False}, {}, 1),
        ({"cores": 8}, {"train_batch_size": 8, "n_ctx": 384}, 1),
        ({}, {"precision": "float32"}, 2),
        ({}, {"train_batch_size": 5}, 1),
        ({}, {"train_batch_size": 2}, 1),
        ({}, {"train_batch_size": 2, "lora_rank": 8}, 2),
        ({}, {"n_layer": 30, "n_embd": 576, "n_head": 9}, 2),
        ({}, {"train_batch_size": 16}, 1),
        ({}, {"n_layer": 24}, 1),
    ],
)
def test_on_amx_a_larger_model_gives_each_core_a_part_or_keeps_its_threads(
    monkeypatch, machine, settings, count
):
    pretend(monkeypatch, **machine)
    monkeypatch.setattr(os, "environ", {})
    config = Config.load("gpt2_small", **{"train_batch_size": 4, "n_ctx": 256} | settings)
    dedicate_process(config)
    assert concurrent_micro_batches(config) == count
    assert os.environ.get("TF_NUM_INTRAOP_THREADS") == ("1" if count > 1 else None)


def test_parts_side_by_side_give_way_where_only_the_whole_batch_fits(monkeypatch):
    pretend(monkeypatch)
    config = small(n_embd=768, n_layer=2, n_ctx=256)
    hardware = Machine(config).hardware
    roomy = make_plan(config, hardware)
    tight = make_plan(config, replace(hardware, memory=roomy.estimate.memory - 1))
    assert roomy.batching.concurrent and not tight.batching.concurrent
    assert tight.fits


def test_a_process_among_several_keeps_its_threads(monkeypatch):
    pretend(monkeypatch)
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert concurrent_micro_batches(Config.load("gpt2_small", train_batch_size=4, n_ctx=256)) == 1


@pytest.mark.parametrize(("amx", "parts"), [(False, 1), (True, 2)])
def test_bfloat16_gradients_follow_float32_where_one_token_fills_the_batch(monkeypatch, amx, parts):
    # Summed in 16 bits, that token's row of the embedding would stop growing after some hundred uses.
    ids = np.where(random_ids(64, 65, seed=1) < 8, random_ids(64, 65), 7)

    def gradients(precision):
        estimator = Estimator(small(train_batch_size=64, n_ctx=64, precision=precision))
        perturbed(estimator)
        return gradients_of(estimator, ids)[1]

    expected = gradients("float32")
    pretend(monkeypatch, amx=amx)
    monkeypatch.setattr(Batching, "of", lambda rows, most: Batching(rows // parts, parts, parts > 1))
    actual = gradients("bfloat16")
    errors = {name: relative_error(actual[name], x) for name, x in expected.items() if x.ndim > 1}
    assert "token_embedding" in errors
    assert all(error < 0.03 for name, error in errors.items() if "bias" not in name), errors
