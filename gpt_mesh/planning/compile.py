"""Handing the real training step to the TPU compiler, which needs no TPU."""

import importlib.util
import json
import os
import subprocess
import sys
from typing import Any

from gpt_mesh.config.layout import Layout
from gpt_mesh.errors import InputError, RunError
from gpt_mesh.mesh.hardware import has_cpu_compiler
from gpt_mesh.mesh.programs import Function, pure
from gpt_mesh.mesh.shim import tf
from gpt_mesh.placement import Storage
from gpt_mesh.planning.plan import Plan
from gpt_mesh.step.program import TrainStep


def to_hlo(function: Function, layout: Layout, state: dict[str, list[int]], signature: Any) -> bytes:
    """One replica's program, as a serialized HLO module. Nothing is allocated.

    It takes the slices in the order of `state`, then the flattened inputs. It returns the new slices, then its output.
    """

    def program(*arguments: tf.Tensor) -> list[tf.Tensor]:
        values = dict(zip(state, arguments, strict=False))
        inputs = tf.nest.pack_sequence_as(signature, arguments[len(state) :])
        changed, output = pure(function, layout, values, inputs)
        return [*(values | changed).values(), output]

    specs = [*map(tf.TensorSpec, state.values()), *tf.nest.flatten(signature)]
    compiled = tf.function(program, jit_compile=True, autograph=False)
    with tf.device("CPU:0"):
        return compiled.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")


def check_compiler() -> None:
    if not has_cpu_compiler():
        raise InputError(
            "--compile: needs the usual tensorflow package, not tensorflow-tpu. Run it on another machine."
        )
    if not (importlib.util.find_spec("jax") and importlib.util.find_spec("libtpu")):
        raise InputError('--compile: needs the TPU compiler. In the clone, run: pip install ".[compile]"')


def compiled_bytes(plan: Plan) -> int:
    """The memory that the compiled step needs on each device."""
    step = TrainStep(
        plan.config, Storage(plan.layout, plan.config.mesh.shard_state), plan.batching, plan.precision
    )
    state = {name: sharding.slice_shape for name, sharding in (step.weights | step.slots).items()}
    hlo = to_hlo(step, plan.layout, state, step.signature())
    # The compiler's library would otherwise ask a cloud metadata address what machine it is on.
    offline = {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": plan.hardware.name.replace("v5e", "v5litepod"),
        "TPU_WORKER_HOSTNAMES": "localhost",
        "JAX_PLATFORMS": "cpu",
    }
    # In a process of its own, since it brings a second copy of XLA.
    command = [sys.executable, "-m", "gpt_mesh.planning.tpu_compiler", plan.hardware.topology or ""]
    done = subprocess.run(
        [*command, str(plan.layout.size), str(len(state))],
        input=hlo,
        capture_output=True,
        env=os.environ | offline,
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
        reason = next((line for line in lines if "RESOURCE_EXHAUSTED" in line), lines[-1])
        raise RunError(f"The TPU compiler refused the step: {reason}")
    return json.loads(done.stdout.splitlines()[-1])["bytes"]
