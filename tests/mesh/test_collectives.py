"""Collectives on devices whose ranks in TensorFlow are not their numbers, and the probe that guards them."""

from pathlib import Path

import numpy as np
import pytest
from support import TWO_BY_TWO, small, trained

from gpt_mesh.config.layout import Layout
from gpt_mesh.errors import RunError
from gpt_mesh.mesh import collectives, probe, programs
from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.mesh.programs import Devices, Mesh
from gpt_mesh.mesh.shim import tf
from gpt_mesh.planning.machine import Machine

LINE = Layout((("x", 3),))


@pytest.fixture(autouse=True)
def nothing_proven(monkeypatch):
    monkeypatch.setattr(programs, "_verified", set())
    monkeypatch.setattr(collectives, "_group_keys", {})  # TensorFlow binds each to its devices.


def shuffled():
    """A cycle, so that the order and its inverse differ."""
    return Mesh(Devices("CPU", {0: "CPU:1", 1: "CPU:2", 2: "CPU:0"}, 3, JitMode.OFF), LINE)


def test_gather_and_scatter_follow_the_meshs_order_whatever_tensorflows():
    values = np.float32(np.random.default_rng(0).integers(0, 99, (3, 6, 2)))

    def run(device, _, x):
        return device.gather(x, ("x",), 0), device.scatter(x, ("x",), 0)

    for number, (gathered, scattered) in enumerate(shuffled().program(run, {})(list(values))):
        np.testing.assert_array_equal(gathered, np.concatenate(values))
        np.testing.assert_array_equal(scattered, np.split(values.sum(0), 3)[number])


@pytest.mark.parametrize("device", ["cpu", "xla-cpu"])
def test_neighbours_along_an_axis_get_each_others_values(device):
    mesh = Machine(small(device=device, device_count=6)).mesh(Layout((("x", 3), ("y", 2))))

    def run(device, _, x):
        return device.collectives.next(x, ("x",)), device.collectives.previous(x, ("x",))

    outputs = mesh.program(run, {})(list(np.arange(6, dtype=np.float32)[:, None]))
    assert [[x.numpy().item() for x in pair] for pair in outputs] == [
        [4, 2],
        [5, 3],
        [0, 4],
        [1, 5],
        [2, 0],
        [3, 1],
    ]


@pytest.mark.parametrize("name", ["gather", "scatter", "next"])
def test_the_probe_finds_a_ring_in_another_order(monkeypatch, name):
    in_order = lambda self, axes: collectives._Ring(tf.range(3), tf.range(3))  # noqa: E731
    monkeypatch.setattr(collectives.RuntimeCollectives, "_ring", in_order)
    with pytest.raises(RunError, match=f"A {name} of known float32 values along x .* came back wrong"):
        shuffled().verify_collectives([probe.Use(name, ("x",), tf.float32)], LINE)


def test_a_wrong_collective_stops_a_run_before_its_first_step(monkeypatch):
    monkeypatch.setattr(collectives.RuntimeCollectives, "max", lambda self, x, axes: x)
    with pytest.raises(
        RunError, match=r"A max of .* along y of the mesh x:2,y:2 came back wrong.*gpt-mesh check"
    ):
        trained(**TWO_BY_TWO, model_path="run")
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize("size", [2, 12, 256, 1024])
def test_the_known_values_sum_exactly_in_bfloat16_and_tell_members_apart(size):
    uses = [probe.Use(name, ("x",), tf.bfloat16) for name in ("sum", "gather", "scatter")]
    (_, total), (_, gathered), (sent, mine) = probe.inputs(uses, Layout((("x", size),)), 1)
    assert 0 < total.max() <= 256 and 0 < mine.max() <= 256 and sent.shape == gathered.shape
    assert len(np.unique(gathered, axis=0)) > 0.5 * size
