"""Several steps in one call, for devices that are slow to reach."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpt_mesh.mesh import jit
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.programs import Function, Ref
from gpt_mesh.mesh.shim import tf
from gpt_mesh.placement.model import pad_rows
from gpt_mesh.step.graph import TrainingGraph
from gpt_mesh.step.program import TrainStep
from gpt_mesh.step.records import Metrics

_MOST_STEPS = 100  # Each step's batch stays on the device until the call ends.


def steps_per_call(graph: TrainingGraph, kind: str) -> int:
    """The host decides the loss scale between steps, so float16 takes one."""
    return (
        min(graph.config.run.iterations, _MOST_STEPS) if kind == "TPU" and graph.precision != "float16" else 1
    )


def signature(step: TrainStep, size: int) -> dict[str, Any]:
    steps = {name: tf.TensorSpec([size, *x.shape], x.dtype) for name, x in step.signature().items()}
    return {"count": tf.TensorSpec([], tf.int32), "steps": steps}


def repeated(step: TrainStep) -> Function:
    """A program that takes `stacked_feeds`, and returns a row of metrics for each step."""

    def run(device: Device, state: Mapping[str, Ref], inputs: Mapping[str, Any]) -> tf.Tensor:
        def body(index: tf.Tensor, values: dict, results: tf.Tensor) -> tuple:
            refs = {name: Ref(value) for name, value in values.items()}
            result = step(device, refs, {name: tf.gather(x, index) for name, x in inputs["steps"].items()})
            values = {name: ref.read_value() for name, ref in refs.items()}
            return index + 1, values, tf.tensor_scatter_nd_update(results, [[index]], [result])

        start = (
            0,
            {name: ref.read_value() for name, ref in state.items()},
            tf.zeros([inputs["steps"]["ids"].shape[0], Metrics.size(step.logged)]),
        )
        _, values, results = jit.loop(lambda index, *_: index < inputs["count"], body, start)
        for name, value in values.items():
            state[name].assign(value)
        return results

    return run


def stacked_feeds(steps: Sequence[Sequence[Mapping[str, np.ndarray]]], size: int) -> list[dict]:
    """From each step's inputs for each device, each device's inputs for a call. They are padded to `size` steps."""
    return [
        {
            "count": np.array(len(feeds), np.int32),
            "steps": {name: pad_rows(np.stack([step[name] for step in feeds]), size) for name in feeds[0]},
        }
        for feeds in zip(*steps, strict=True)
    ]
