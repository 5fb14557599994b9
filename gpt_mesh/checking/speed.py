"""How fast these devices train, and how much of their arithmetic that uses."""

import statistics
import time
from typing import Any

import numpy as np

from gpt_mesh.checking.trial import Trial
from gpt_mesh.mesh.programs import Mesh
from gpt_mesh.mesh.shim import tf
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import Plan
from gpt_mesh.training.hooks import utilization

_WARM_UP, _TIMED = 2, 10


def measure(machine: Machine, plan: Plan) -> str:
    config, trial = plan.config, Trial(machine, plan)
    rate = statistics.median(line["tokens_per_second"] for line in trial.train(_WARM_UP + _TIMED)[_WARM_UP:])
    peak, of_what = utilization.peak_of(plan), "peak"
    if peak is None:
        peak, of_what = _matmul_rate(trial.mesh, tf.as_dtype(plan.precision)), "measured matmul rate"
    return (
        f"{rate:,.0f} tokens/s, {rate * utilization.flops_per_token(config.model) / peak:.1%} of the {of_what} of "
        f"{peak / 1e12:,.4g} TFLOP/s; {plan.estimate.parameters:,} parameters, batch {config.batch_size} x "
        f"{config.model.n_ctx}, {plan.precision}, mesh {plan.layout.mesh_shape}, layout {str(plan.layout) or 'none'}"
    )


def _matmul_rate(mesh: Mesh, dtype: tf.DType) -> float:
    """FLOPs a second of all devices at once, since virtual ones share their cores."""
    size, repeats = (512, 16) if mesh.devices.is_cpu else (4096, 64)

    def chain(_: Any, __: Any, seed: tf.Tensor) -> tf.Tensor:
        x = matrix = tf.cast(tf.random.stateless_uniform([size, size], seed, 0, 2 / size), dtype)
        for _ in range(repeats):
            x = tf.matmul(x, matrix)
        return tf.reduce_sum(tf.cast(x, tf.float32))

    program, seconds = mesh.program(chain, {}), []
    for _ in range(4):
        mesh.sum_over_processes(0)
        started = time.perf_counter()
        program([np.zeros(2, np.int32)] * len(mesh.local))[0].numpy()
        mesh.sum_over_processes(0)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 * repeats * mesh.devices.count / min(seconds)
