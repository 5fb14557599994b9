import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import metrics_of, random_input_fn, small, trained
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gpt_mesh import Config, Estimator, InputError, files
from gpt_mesh.training.hooks import utilization
from gpt_mesh.training.hooks.plot import LossPlot


def drawn(folder, curve="training"):
    picture = ElementTree.fromstring(files.read_bytes(f"{folder}/loss.svg"))
    points = picture.find(f"*[@id='{curve}']").get("points").split()
    return np.array([point.split(",") for point in points], float).T


def test_tensorboard_and_the_plot_show_each_step_once_after_a_run_died_and_resumed():
    config = small(n_layer=2, steps_per_checkpoint=2, peak_tflops=0.5, profile_steps=[2, 3])
    Estimator(config).train(random_input_fn)
    (profile,) = Path(config.model_path).glob("plugins/profile/*/*.xplane.pb")
    assert b"MatMul" in profile.read_bytes()
    shutil.rmtree(f"{config.model_path}/checkpoint-00000003")
    Estimator(config.replace(train_steps=5, profile_steps=None)).train(random_input_fn)

    events = EventAccumulator(config.model_path).Reload()
    for key in "loss", "grad_norm", "lr", "tokens_per_second", "mfu":
        assert [event.step for event in events.Scalars(key)] == [1, 2, 3, 4, 5]
        np.testing.assert_allclose(
            [e.value for e in events.Scalars(key)], metrics_of(config.model_path, key), 1e-6
        )
    _, heights = drawn(config.model_path)
    assert np.corrcoef(heights, metrics_of(config.model_path, "loss"))[0, 1] < -0.999

    # Six for each weight of a matrix, and 12 x layers x width x context for attention, as in PaLM's appendix B.
    flops = 6 * (2 * 12 * 32 * 32 + 257 * 32) + 12 * 2 * 32 * 16
    line = metrics_of(config.model_path)[-1]
    assert line["mfu"] == pytest.approx(line["tokens_per_second"] * flops / 0.5e12)


def test_a_long_run_in_a_bucket_is_drawn_small_with_its_held_out_loss_and_without_its_nans():
    plot = LossPlot("ram://watched", 0)
    for step in range(1, 20_001):
        held_out = {"eval_loss": 3.0} if step % 5000 == 0 else {}
        plot.after_step({"step": step, "loss": np.nan if step == 7 else 2 + 100 / step, **held_out})
    plot.end()
    across, heights = drawn("ram://watched")
    assert 300 <= len(across) <= 600 and (np.diff(across) > 0).all() and (np.diff(heights) >= 0).all()
    assert drawn("ram://watched", "held-out").shape == (2, 4)


@pytest.mark.parametrize(
    ("devices", "tflops"),
    [
        ("8 x GPU (NVIDIA A100-SXM4-80GB)", 312),
        ("1 x GPU (Tesla T4)", 65),
        ("2 x GPU (NVIDIA H100 80GB HBM3) in 2 processes", 989),
        ("1 x GPU (NVIDIA GeForce RTX 4090)", 165),
        ("4 x TPU (my-v4-8)", 275),
        ("1 x GPU (NVIDIA H100 PCIe)", None),
        ("1 x GPU (NVIDIA L40S)", None),
        ("1 x GPU (NVIDIA T400)", None),
        ("8 x TPU (local)", None),
        ("1 x CPU (2 cores)", None),
    ],
)
def test_utilization_is_reported_only_where_the_peak_is_known(devices, tflops):
    assert utilization.known_peak(devices) == (tflops and tflops * 1e12)


def test_gpt2_needs_the_flops_that_nanogpt_counts():
    weights_without_positions = 124_439_808 - 1024 * 768
    expected = 6 * weights_without_positions + 12 * 12 * 768 * 1024
    assert utilization.flops_per_token(Config.load("gpt2_small").model) == pytest.approx(expected, rel=2e-3)


def test_weights_and_biases_gets_every_step_offline(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    # Its machine monitor looks for cloud metadata.
    settings |= dict.fromkeys(["_DISABLE_STATS", "_DISABLE_META", "_DISABLE_MACHINE_INFO"], "true")
    for name, value in (settings | dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        folder = Path(trained(wandb_project="test").config.model_path)
    finally:
        wandb.teardown()
    (log,) = folder.glob(f"wandb/offline-run-*/run-{(folder / 'wandb_id').read_text()}.wandb")
    # After a header, each record has a checksum, its length and a type. So few fit the first block.
    content, losses = log.read_bytes()[7:], []
    while content:
        end = 7 + int.from_bytes(content[4:6], "little")
        items = Record.FromString(content[7:end]).history.item
        losses += [json.loads(item.value_json) for item in items if "loss" in (item.key, *item.nested_key)]
        content = content[end:]
    assert losses == metrics_of(folder, "loss").tolist()


def test_weights_and_biases_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        trained(wandb_project="test")


@pytest.mark.parametrize("steps", [0, [5, 2], [1, 2, 3], "first"])
def test_profile_steps_that_are_no_span_are_refused(steps):
    with pytest.raises(InputError, match="profile_steps"):
        small(profile_steps=steps)
