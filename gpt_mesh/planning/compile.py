"""Handing the real training step to the compiler for a GPU or a TPU, which needs neither."""

import dataclasses
import json
import os
import subprocess
import sys

from gpt_mesh.errors import InputError, RunError
from gpt_mesh.host import runtime
from gpt_mesh.mesh import xla
from gpt_mesh.mesh.hardware import missing_runtime
from gpt_mesh.mesh.shim import tf
from gpt_mesh.planning.estimate import gpu_of
from gpt_mesh.planning.hardware import Hardware
from gpt_mesh.planning.plan import Plan
from gpt_mesh.step.program import TrainStep


def lowered(plan: Plan) -> xla.Lowered:
    """The program that a run would call."""
    graph, step = plan.graph, TrainStep(plan.graph)
    state = {
        name: x.slice_spec
        for name, x in (graph.weights | graph.slots | graph.companion_weights | step.scratch).items()
    }
    with runtime.paused_collector():
        tf.config.experimental.enable_tensor_float_32_execution(False)  # As in a run.
        return xla.lower(step, plan.layout, state, step.signature(), gpu_of(plan.hardware, plan.config))


def check_compiler(hardware: Hardware) -> None:
    if fix := missing_runtime(hardware.kind):
        raise InputError(f"--compile: needs the {hardware.kind} compiler. {fix}")


def compiled(plan: Plan) -> dict[str, float]:
    """`bytes_compiled`, the memory that the step needs on each device; for a GPU also what its kernels move."""
    hardware, step = plan.hardware, lowered(plan)
    offline = {
        # The TPU's compiler would otherwise ask a cloud metadata address what machine it is on.
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": hardware.name.replace("v5e", "v5litepod"),
        "TPU_WORKER_HOSTNAMES": "localhost",
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    }
    flags = xla.flags_of(gpu_of(hardware, plan.config), plan.layout.size)
    job = {
        "hardware": dataclasses.asdict(hardware),
        "replicas": plan.layout.size,
        "aliases": list(step.aliases.items()),
        "flags": flags and flags | {"xla_gpu_autotune_level": 0},  # Tuning needs the GPU.
    }
    # In a process of its own, since JAX reads those variables once.
    done = subprocess.run(
        [sys.executable, "-m", "gpt_mesh.planning.compiler", json.dumps(job)],
        input=step.hlo,
        capture_output=True,
        env=os.environ | offline,
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
        reason = next((line for line in lines if "RESOURCE_EXHAUSTED" in line), lines[-1])
        raise RunError(f"The {hardware.kind} compiler refused the step: {reason}")
    return json.loads(done.stdout.splitlines()[-1])
