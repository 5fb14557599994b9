"""Writing checkpoints. Each process stores its own slices; the first one then writes the marker."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import math
import os
import platform
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gpt_mesh import files
from gpt_mesh.checkpoint import native
from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.config import Config
from gpt_mesh.errors import InputError, RunError
from gpt_mesh.mesh.programs import Mesh, State
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.variables import Region, host_of
from gpt_mesh.text import Tokenizer

# A reader loads whole stored pieces, so small ones let any mesh read its slices without building a tensor.
PIECE_ELEMENTS = 1 << 23


def save(mesh: Mesh, state: State, config: Config, progress: Progress, tokenizer: Tokenizer | None) -> str:
    """All processes must call it. Returns the checkpoint's folder."""
    folder = native.folder_of(config.model_path, progress.step)
    is_chief = mesh.devices.is_chief
    with _together(mesh, folder):
        if is_chief:
            if files.exists(folder) and not native.is_complete(folder):
                files.remove(folder)  # What a killed run left of this very step.
            if files.exists(folder):
                raise OSError("a checkpoint of this step is there already")
            files.make_dirs(folder)
    with _together(mesh, folder):
        _write_slices(state, files.join(folder, f"part-{mesh.local[0]}"))
    with _together(mesh, folder):
        if is_chief:
            _merge_parts(folder)
            if tokenizer:
                tokenizer.save(folder)
            _write_marker(folder, state, config, progress)
    return folder


def prune(model_path: str, keep: int) -> None:
    """Removes all but the newest `keep` checkpoints and the one with the lowest held-out loss."""
    folders = native.checkpoint_folders(model_path)
    readable = []
    for folder in filter(native.is_complete, folders):
        with contextlib.suppress(InputError):
            readable.append(native.Checkpoint.open(folder))
    scored = [(c.progress.eval_loss, c.path) for c in readable if c.progress.eval_loss is not None]
    best = min(scored)[1] if scored else None
    for checkpoint in readable[:-keep] if keep else []:
        if checkpoint.path != best:
            files.remove(
                files.join(checkpoint.path, native.MARKER)
            )  # First, so that no half of it is ever seen.
    for folder in folders:
        if not native.is_complete(folder) and readable and folder < readable[-1].path:
            files.remove(folder)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "tensorflow": tf.__version__}
    for package in "gpt-mesh", "mesh-tensorflow", "tokenizers", "numpy":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


@contextlib.contextmanager
def _together(mesh: Mesh, folder: str) -> Iterator[None]:
    """Waits for all processes to finish the block. If one fails, all do."""
    reason = None
    try:
        yield
    except OSError as error:
        reason = error.strerror or str(error)
    except tf.errors.OpError as error:
        reason = error.message.rpartition("}} ")[2].partition(" [Op:")[0].splitlines()[0]
    if mesh.sum_over_processes(reason is not None)[0]:
        if mesh.devices.is_chief and not native.is_complete(folder):
            with contextlib.suppress(OSError):
                files.remove(folder)
        raise RunError(
            f"{folder}: could not be written ({reason or 'on another host'}). Earlier checkpoints are intact: "
            "free some space or fix the folder, and run the same command again."
        )


def _write_slices(state: State, prefix: str) -> None:
    by_host = defaultdict(list)
    for name, variable in state.items():
        for region, value in variable.owned():
            for piece, part in _pieces(region, value):
                by_host[host_of(value)].append(
                    (name, native.slice_spec(variable.sharding.shape, piece), part)
                )
    for i, (host, entries) in enumerate(by_host.items()):
        names, specs, tensors = zip(*entries, strict=True)
        with tf.device(host):
            tf.raw_ops.SaveV2(
                prefix=f"{prefix}-{i}", tensor_names=names, shape_and_slices=specs, tensors=tensors
            )


def _pieces(region: Region, value: tf.Tensor) -> Iterator[tuple[Region, tf.Tensor]]:
    if math.prod(value.shape) <= PIECE_ELEMENTS:
        yield region, value
        return
    # A multiple of 16 rows keeps each piece aligned, and so a view rather than a copy.
    rows = max(16, PIECE_ELEMENTS // math.prod(value.shape[1:]) // 16 * 16)
    for start in range(0, value.shape[0], rows):
        with tf.device(value.device):
            part = value[start : start + rows]
        yield (slice(region[0].start + start, region[0].start + start + part.shape[0]), *region[1:]), part


def _merge_parts(folder: str) -> None:
    parts = [files.join(folder, name[:-6]) for name in files.list_dir(folder) if name.endswith(".index")]
    with tf.device("CPU:0"):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts,
            destination_prefix=files.join(folder, native.BUNDLE),
            delete_old_dirs=False,
        )


def _write_marker(folder: str, state: State, config: Config, progress: Progress) -> None:
    stored: dict[str, dict[str, Any]] = {}
    for name in files.list_dir(folder):
        path = files.join(folder, name)
        files.sync(path)
        stored[name] = {"bytes": files.size(path)}
        if ".data-" not in name:  # The bundle has a checksum for each piece of these.
            stored[name]["sha256"] = hashlib.sha256(files.read_bytes(path)).hexdigest()
    manifest = {
        "format": native.FORMAT,
        "version": native.VERSION,
        "name": config.name,
        "progress": dataclasses.asdict(progress),
        "config": config.given,
        "working_folder": os.getcwd(),
        "versions": versions(),
        "files": stored,
        "tensors": {name: list(variable.sharding.shape) for name, variable in state.items()},
    }
    manifest["checksum"] = native.checksum(manifest)
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items())
    files.write_bytes(files.join(folder, native.MARKER), f"{{\n{lines}\n}}\n".encode())
