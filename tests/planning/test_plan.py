import json
from pathlib import Path

import pytest
from support import command, random_input_fn, small

from gpt_mesh import Config, Estimator, InputError
from gpt_mesh.planning.hardware import GIB, named_hardware
from gpt_mesh.planning.layouts import candidates
from gpt_mesh.planning.plan import make_plan


def plan(capsys, *arguments):
    status, out, _ = command(capsys, "plan", *arguments, "--json")
    assert status == 0
    return json.loads(out)


def test_gpt3_xl_with_adam_does_not_fit_a_t4_and_the_advice_does(capsys):
    result = plan(capsys, "gpt3_XL", "--hardware", "t4")
    assert not result["fits"] and result["mesh_shape"] == "x:1,y:1"
    assert result["bytes_optimizer"] == pytest.approx(8 * result["parameters"], rel=1e-3)
    assert plan(capsys, "gpt3_XL", *result["advice"].split(), "--hardware", "t4")["fits"]


def test_data_parallel_traffic_is_that_of_a_ring_all_reduce_once_a_step(capsys):
    arguments = (
        "tiny",
        "mesh_shape=x:4",
        "layout=batch:x",
        "tokens_per_mb_per_replica=64",
        "--hardware",
        "4x16gb",
    )
    result = plan(capsys, *arguments)
    assert result["micro_batches"] == 3
    assert result["bytes_sent_per_step"] == 2 * 3 / 4 * 4 * result["parameters"]


def test_recomputation_and_sharding_lower_the_estimate():
    config, hardware = (
        Config.load("gpt2_small", train_batch_size=32, mesh_shape="x:4", layout="batch:x"),
        named_hardware("4xh100"),
    )
    plain, recomputed, sharded = (
        make_plan(config.replace(**change), hardware).estimate
        for change in ({}, {"recompute_grad": True}, {"shard_state": "all"})
    )
    assert recomputed.activations < plain.activations / 2 and recomputed.flops > 1.15 * plain.flops
    assert sharded.weights + sharded.optimizer == pytest.approx(
        (plain.weights + plain.optimizer) / 4, rel=0.01
    )


def test_auto_splits_the_batch_if_it_can_and_the_model_if_it_must():
    assert str(make_plan(Config.load("gpt2_small"), named_hardware("8xa100-80gb")).layout) == "batch:x"
    large = Config.load(
        "gpt3_2-7B", n_layer=8, attention_types=None, mesh_shape="auto", layout="auto", shard_state="none"
    )
    chosen = make_plan(large, named_hardware("4x8gb"))
    assert chosen.fits and chosen.layout.parts("heads") > 1


@pytest.mark.parametrize(
    ("mesh_shape", "layout", "devices", "expected"),
    [
        ("x:128,y:2", "batch:x,embd:y", 8, "x:4,y:2"),
        ("x:128,y:2", "batch:x,embd:y", 3, "x:3,y:1"),
        ("x:2,y:2", "batch:x,heads:y", 32, "x:16,y:2"),
        ("x:4", "heads:x", 2, "x:2"),
        ("x:4", "heads:x", 6, "x:2,data:3"),
    ],
)
def test_refitting_keeps_the_models_split_and_moves_the_batchs(mesh_shape, layout, devices, expected):
    assert [
        found.mesh_shape for found in candidates(small(mesh_shape=mesh_shape, layout=layout), devices)
    ] == [expected]


def test_a_refitted_run_keeps_its_batch_by_accumulating():
    batching = make_plan(
        small(mesh_shape="x:8", layout="batch:x", train_batch_size=16), named_hardware("2xt4")
    ).batching
    assert (batching.micro_batch, batching.count) == (2, 4)


def test_a_run_that_cannot_fit_stops_before_it_starts_unless_told_to_try(monkeypatch):
    monkeypatch.setattr("gpt_mesh.mesh.hardware.host_memory", lambda: 2 * GIB)
    with pytest.raises(InputError, match=r"does not fit.*tokens_per_mb_per_replica=16\n.*check_memory=false"):
        Estimator(small(train_batch_size=100_000, model_path="big")).train(random_input_fn)
    assert not Path("big").exists()
    monkeypatch.setattr("gpt_mesh.mesh.hardware.host_memory", lambda: 1000)
    Estimator(small(check_memory=False, model_path="anyway")).train(random_input_fn)
    assert Path("anyway/checkpoint-00000003").exists()


@pytest.mark.parametrize(
    ("name", "count", "topology"),
    [
        ("v5e-256", 256, "v5e:16x16"),
        ("v6e-8", 8, "v6e:2x4"),
        ("v3-8", 8, "v3:2x2"),
        ("v4-32", 16, "v4:2x2x4"),
        ("8xH100", 8, None),
    ],
)
def test_hardware_names_give_devices_and_topologies(name, count, topology):
    assert (named_hardware(name).count, named_hardware(name).topology) == (count, topology)
