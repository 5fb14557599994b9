import importlib.util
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
    assert not result["fits"] and result["mesh_shape"] == "x:1"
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
    assert chosen.fits and chosen.layout.parts("vocab") > 1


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


def test_a_refitted_run_keeps_its_batch_in_micro_batches_as_large_as_fit():
    config = small(mesh_shape="x:8", layout="batch:x", train_batch_size=4096, n_vocab=50257)
    roomy, tight = (make_plan(config, named_hardware(name)) for name in ("2xt4", "2x1gb"))
    assert (roomy.batching.micro_batch, roomy.batching.count) == (2048, 1)
    assert tight.batching.count > 1 and tight.batching.size >= 2048
    assert 0.9 * GIB < tight.estimate.memory <= GIB


def test_settings_that_leave_memory_idle_are_kept_and_get_advice(capsys):
    arguments = "gpt3_6-7B", "n_layer=2", "tokens_per_mb_per_replica=2048", "--hardware", "8xh100"
    held = plan(capsys, *arguments)
    advised = plan(capsys, *arguments, *held["advice"].split())
    assert (held["fits"], held["micro_batch"], advised["fits"]) == (True, 1, True)
    assert advised["bytes_per_device"] > 2 * held["bytes_per_device"] and "advice" not in advised
    assert advised["bytes_sent_per_step"] < held["bytes_sent_per_step"] / 4


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason='needs pip install ".[gpu]"')
def test_gpt2_compiled_for_an_h100_keeps_to_its_bytes(capsys):
    arguments = "gpt2_small", "train_batch_size=32", "--hardware", "h100", "--compile"
    plain, masked = plan(capsys, *arguments), plan(capsys, *arguments, "mask_documents=true")
    assert plain["bytes_moved_other"] <= 48e9 and plain["bytes_moved"] <= 101e9
    assert plan(capsys, *arguments, "scan_layers=true")["bytes_moved"] <= 125e9
    assert plain["bytes_compiled"] <= 12 * GIB and masked["bytes_moved"] <= 1.1 * plain["bytes_moved"]
    assert 0.95 <= plain["bytes_per_device"] / plain["bytes_compiled"] <= 1.2


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason='needs pip install ".[gpu]"')
def test_xl_compiled_for_eight_h100s_hides_most_of_its_collectives(capsys):
    assert plan(capsys, "gpt3_XL", "--hardware", "8xh100", "--compile")["overlapped"] >= 0.8


def test_compiling_without_the_compiler_names_the_extra(capsys, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    status, _, err = command(capsys, "plan", "tiny", "--hardware", "h100", "--compile")
    assert status == 2 and ".[gpu]" in err


def test_a_run_that_cannot_fit_stops_before_it_starts_unless_told_to_try(monkeypatch):
    monkeypatch.setattr("gpt_mesh.host.runtime.host_memory", lambda: 2 * GIB)
    with pytest.raises(InputError, match=r"does not fit.*tokens_per_mb_per_replica=16\n.*check_memory=false"):
        Estimator(small(train_batch_size=100_000, model_path="big")).train(random_input_fn)
    assert not Path("big").exists()
    monkeypatch.setattr("gpt_mesh.host.runtime.host_memory", lambda: 1000)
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
