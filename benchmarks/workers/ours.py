"""gpt-mesh through its public interface: the real loop, with its data and its logging."""

import time
from typing import Any

import numpy as np
from protocol import CASE, jax_peak, report, serve, training_settings, wait_for_round, watch_device

import gpt_mesh
from gpt_mesh import Config, Hook
from gpt_mesh.config import Layout
from gpt_mesh.host import accelerators, runtime
from gpt_mesh.inputs import Inputs
from gpt_mesh.planning.cores import dedicate_process

ON_GPU = accelerators.nvidia_gpu_present()


class Rounds(Hook):
    """On a GPU, a step is queued when a round ends. It runs during the pause, and is not counted."""

    needs_weights = False

    def __init__(self) -> None:
        self._started, self._first = 0.0, CASE.warm_up - CASE.steps

    def after_step(self, metrics: dict[str, Any]) -> None:
        if metrics["step"] == self._first + CASE.steps:
            rate = CASE.steps * CASE.batch * CASE.n_ctx / (time.perf_counter() - self._started)
            time.sleep(ON_GPU * 2 * CASE.batch * CASE.n_ctx / metrics["tokens_per_second"])
            report(rate=rate)
            wait_for_round()
            self._first = metrics["step"] + ON_GPU
        if metrics["step"] == self._first:
            self._started = time.perf_counter()


def train() -> None:
    config = Config.load(CASE.config, **training_settings())
    dedicate_process(Inputs.of(config).config)  # As `gpt-mesh train` does.
    gpt_mesh.Estimator(config).train(hooks=[Rounds()])


def matmul() -> None:
    """Our runtime's own rate, at the shape of GPT-2's MLP."""
    from gpt_mesh.mesh.shim import tf
    from gpt_mesh.planning.machine import Machine

    rows, repeats = (16384, 200) if ON_GPU else (1024, 20)

    def chain(_: Any, __: Any, seed: Any) -> Any:
        x, up, down = (
            tf.cast(tf.random.stateless_normal(shape, seed, stddev=shape[0] ** -0.5), CASE.precision)
            for shape in ([rows, 768], [768, 3072], [3072, 768])
        )
        for _ in range(repeats):
            x = x @ up @ down
        return tf.reduce_sum(x)

    program = Machine(Config.load("tiny", device_count=1)).mesh(Layout((("x", 1),))).program(chain, {})
    serve(lambda: program([np.zeros(2, np.int32)])[0].numpy(), repeats * 4 * rows * 768 * 3072)


runtime.own_process()  # As the `gpt-mesh` command does.
if ON_GPU:
    watch_device(jax_peak)
{"train": train, "matmul": matmul}[CASE.task]()
