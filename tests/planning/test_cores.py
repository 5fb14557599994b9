"""Parts of a batch side by side, and the forms that bfloat16 takes on a CPU."""

import itertools
import os
from dataclasses import replace

import numpy as np
import pytest
from support import gradients_of, perturbed, random_ids, relative_error, small

from gpt_mesh import Config, Estimator
from gpt_mesh.host import runtime
from gpt_mesh.mesh.shim import tf
from gpt_mesh.planning.cores import concurrent_micro_batches, dedicate_process
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import make_plan
from gpt_mesh.step.graph import Batching


def pretend(monkeypatch, cores=2, amx=True, memory=24 << 30):
    monkeypatch.setattr(runtime, "cores", lambda: cores)
    monkeypatch.setattr(runtime, "host_memory", lambda: memory)
    monkeypatch.setattr(runtime, "has_amx", lambda: amx)


def test_threads_are_given_up_only_for_equal_parts_that_have_a_core_each(monkeypatch):
    counts = set()
    for cores, rows, n_embd in itertools.product([2, 3, 8], [1, 4, 5, 6, 64], [96, 768]):
        pretend(monkeypatch, cores)
        monkeypatch.setattr(os, "environ", {})
        config = Config.load("gpt2_small", train_batch_size=rows, n_ctx=256, n_embd=n_embd)
        dedicate_process(config)
        counts.add(count := concurrent_micro_batches(config))
        assert rows % count == 0 and count <= cores
        assert os.environ.get("TF_NUM_INTRAOP_THREADS") == ("1" if count > 1 else None)
    assert {1, 2, 3} <= counts


def test_parts_side_by_side_give_way_where_only_the_whole_batch_fits(monkeypatch):
    pretend(monkeypatch)
    config = small(n_embd=768, n_layer=2, n_ctx=256)
    hardware = Machine(config).hardware
    roomy = make_plan(config, hardware)
    tight = make_plan(config, replace(hardware, memory=roomy.estimate.memory - 1))
    assert roomy.batching.concurrent and not tight.batching.concurrent
    assert tight.fits


@pytest.mark.parametrize("keys", [{"n_layer": 2}, {"n_layer": 4, "n_embd": 1536}, {"lora_rank": 8}], ids=str)
def test_in_the_least_memory_that_gives_each_core_a_part_the_plan_has_those_parts(monkeypatch, keys):
    """Otherwise the run would keep one thread for a whole batch."""
    config = Config.load("gpt2_small", n_ctx=1024, train_batch_tokens=6144, scan_layers=True, **keys)
    for memory in itertools.count(1 << 30, 1 << 28):
        pretend(monkeypatch, memory=memory)
        if concurrent_micro_batches(config) > 1:
            break
    plan = make_plan(config, replace(Machine(config).hardware, memory=memory))
    assert memory > 1 << 30 and plan.batching.concurrent


def test_rows_that_are_scored_side_by_side_keep_their_results_and_their_order(monkeypatch):
    def scored():
        estimator, ids = perturbed(Estimator(small(n_layer=2))), random_ids(5, 17)
        rows = tf.data.Dataset.from_tensor_slices(ids)
        states = estimator.hidden_states(ids[:, 1:])
        return estimator.evaluate(lambda _: rows)["loss"], estimator.logits(ids[:, 1:]), states

    expected = scored()
    pretend(monkeypatch, cores=3)
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "1")
    monkeypatch.setattr("gpt_mesh.evaluation.scorer._LEAST_ELEMENTS", 0)
    for actual, wanted in zip(scored(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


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
