"""The checks, in order. All processes run all of them."""

import contextlib
import functools
import importlib.metadata
import platform
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh import files
from gpt_mesh.checking import attention, settings, speed
from gpt_mesh.checking.trial import Trial
from gpt_mesh.checkpoint import lookup
from gpt_mesh.checkpoint.native.writing import versions
from gpt_mesh.config import Config, Layout
from gpt_mesh.errors import InputError, RunError, reason_of
from gpt_mesh.host import runtime
from gpt_mesh.mesh import probe
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.mesh.hardware import host_cpu
from gpt_mesh.mesh.shim import tf
from gpt_mesh.planning.advice import misfit_message
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import make_plan

_STEPS = 3
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03, "float16": 0.01}
_LIBRARIES = r"jaxlib|libtpu|nvidia-(cudnn|nccl|cublas)(-cu\d+)?"

Verdict = tuple[bool, str]


class Outcome(NamedTuple):
    check: str
    ok: bool
    detail: str


def outcomes(overrides: dict[str, Any]) -> Iterator[Outcome]:
    checks = _Checks(overrides)
    for name, check in checks.by_name().items():
        try:
            with plain_errors():
                yield Outcome(name, *check())
        except (RunError, InputError, OSError, tf.errors.OpError) as error:
            yield Outcome(
                name, False, reason_of(error) if isinstance(error, tf.errors.OpError) else str(error)
            )
            # The other processes may not have met this fault, and could not be kept in step.
            if checks.devices.processes > 1 and not isinstance(error, probe.WrongCollectiveError):
                break
    yield Outcome("versions", True, _versions(checks.devices.description))


class _Checks:
    def __init__(self, overrides: dict[str, Any]) -> None:
        self._base, self._overrides = settings.device_config(overrides), overrides
        self._machine = Machine(self._base)
        self.devices = self._machine.devices
        timed = settings.timed_config(overrides, self.devices.kind, self.devices.count)
        self._timed = make_plan(timed, self._machine.hardware)
        self._small = settings.small_config(self._base, self.devices.count, self._timed.layout)
        self._resumed = list(settings.standard_placements(self._small, self.devices.count).values())[-1]

    def by_name(self) -> dict[str, Callable[[], Verdict]]:
        count = self.devices.count
        precisions = [name for name in _TOLERANCES if (name, self.devices.kind) != ("float16", "TPU")]
        runs: dict[str, dict[str, Any]] = {name: {"precision": name} for name in precisions}
        if given := {key: self._overrides[key] for key in settings.PLACEMENT_KEYS if key in self._overrides}:
            layout = self._timed.layout
            runs["given_layout"] = given | {"mesh_shape": layout.mesh_shape, "layout": str(layout)}
        runs |= settings.standard_placements(self._small, count)
        return {
            "collectives": self._collectives,
            "attention": self._attention,
            **{name: functools.partial(self._steps, changes) for name, changes in runs.items()},
            "resume": self._resume,
            "speed": self._speed,
        }

    def _collectives(self) -> Verdict:
        count, parts = self.devices.count, settings.tensor_parts(self.devices.count)
        if count == 1:
            return True, "one device needs none"
        layout = Layout((("x", count // parts), ("y", parts)))
        groups = dict.fromkeys([*((axis,) for axis in layout.split_axes), layout.split_axes])
        uses = [
            probe.Use(name, axes, dtype)
            for axes in groups
            for name in probe.COLLECTIVES
            for dtype in (tf.float32, tf.bfloat16)
        ]
        self._machine.mesh(layout).verify_collectives(uses, layout)
        return True, f"{', '.join(probe.COLLECTIVES)} are exact along each axis of {layout.mesh_shape}"

    def _attention(self) -> Verdict:
        mesh = self._machine.mesh(Layout((("x", self.devices.count),)))
        precision = self._timed.graph.precision
        errors, supported, used = zip(
            *(attention.measure(mesh, tf.as_dtype(precision), masked) for masked in (False, True)),
            strict=True,
        )
        error = float(np.max(errors))
        kernel = (
            "cuDNN"
            if all(used)
            else "cuDNN failed its trial, so blockwise"
            if any(supported)
            else "blockwise"
        )
        (faults,) = mesh.sum_over_processes(not error <= _TOLERANCES[precision] or used != supported)
        return not faults, f"{kernel}, {precision}: off by {error:.1e}"

    @functools.cached_property
    def _expected(self) -> np.ndarray:
        config = self._small.replace(mesh_shape="x:1")
        machine = Machine(config, host_cpu())
        return _numbers(Trial(machine, make_plan(config, machine.hardware)).train(_STEPS))

    def _steps(self, changes: dict[str, Any]) -> Verdict:
        config = self._small.replace(**changes)
        error = _error(_numbers(self._trial(config).train(_STEPS)), self._expected)
        return error <= _TOLERANCES[config.mesh.precision], (
            f"off by {error:.1e} from one CPU device after {_STEPS} steps on {config.mesh.mesh_shape}"
        )

    def _resume(self) -> Verdict:
        """In the precision of a run, so that the kernels of a run are tried."""
        trial = self._trial(self._small.replace(**self._resumed, precision=self._timed.precision))
        trial.train(_STEPS)
        (number,) = trial.mesh.sum_over_processes(secrets.randbelow(1 << 24) * self.devices.is_chief)
        folder = files.join(self._base.model_path, f"check-{number:08.0f}")
        try:
            trial.save(folder)
            unbroken = _numbers(trial.train(_STEPS))
            trial.state.rewind(lookup.open_model(folder))
        finally:
            if self.devices.is_chief:
                with contextlib.suppress(OSError):
                    files.remove(folder)
        error = _error(_numbers(trial.train(_STEPS)), unbroken)
        allowed = (
            _TOLERANCES[self._timed.precision]
            if self.devices.gpu and not self.devices.gpu.deterministic
            else 0.0
        )
        return error <= allowed, f"off by {error:.1e} after a save" if error else "the same bits after a save"

    def _speed(self) -> Verdict:
        plan = self._timed
        if not plan.fits and plan.config.mesh.check_memory:
            return False, " ".join(misfit_message(plan).splitlines())
        return True, speed.measure(Machine(plan.config), plan)

    def _trial(self, config: Config) -> Trial:
        return Trial(Machine(config), make_plan(config, self._machine.hardware))


def _numbers(lines: list[dict[str, Any]]) -> np.ndarray:
    """For each step, the loss and each parameter's gradient norm."""
    return np.array(
        [[x["loss"], *(x[key] for key in sorted(x) if key.startswith("grad_norm/"))] for x in lines]
    )


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest relative error in a step's loss, or in its vector of norms."""
    losses = np.abs(actual[:, 0] / expected[:, 0] - 1)
    norms = np.linalg.norm(actual[:, 1:] - expected[:, 1:], axis=1) / np.linalg.norm(expected[:, 1:], axis=1)
    return float(np.max([losses, norms]))


def _versions(devices: str) -> str:
    found = versions()
    for package in importlib.metadata.distributions():
        if re.fullmatch(_LIBRARIES, package.name or ""):
            found[package.name] = package.version
    listed = ", ".join(f"{name} {version}" for name, version in found.items())
    return f"{devices}; {platform.platform()}, {runtime.cores()} cores; {listed}"
