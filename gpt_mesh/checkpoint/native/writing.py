"""Writing checkpoints. Each process stores its own slices; the first one then writes the marker."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import platform
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from gpt_mesh import files, runtime
from gpt_mesh.checkpoint import native, origins
from gpt_mesh.checkpoint.native import local_bundle
from gpt_mesh.checkpoint.native.local_bundle import Piece
from gpt_mesh.checkpoint.native.sharing import SharedBundle
from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.config import Config
from gpt_mesh.errors import InputError, RunError, reason_of
from gpt_mesh.mesh.hardware import host_memory
from gpt_mesh.mesh.programs import Mesh, State
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.variables import Region, host_of, names_in, stored_shapes
from gpt_mesh.tokenizer import Tokenizer

# Tensors are stored in pieces of at most this size, so that any mesh can read its slices and little more.
PIECE_ELEMENTS = 1 << 23
# The threads are kept between saves: each new one would leave a buffer of 8 MB in another of malloc's arenas.
_WRITERS = ThreadPoolExecutor(256, "write")
_DIRECT_WRITERS = 3

Entries = dict[str, list[Piece]]


class Saver:
    """Saves a run's state, holding training up only until the variables may change again."""

    def __init__(
        self,
        mesh: Mesh,
        state: State,
        config: Config,
        tokenizer: Tokenizer | None,
        frozen: Collection[str] = (),
        resumed: str | None = None,
    ) -> None:
        """The `frozen` variables are written once. Later checkpoints link to those files, or to `resumed`'s."""
        self._mesh, self._config, self._tokenizer = mesh, config, tokenizer
        self._shared = SharedBundle.of(resumed) if frozen and resumed and mesh.devices.is_chief else None
        self._start = origins.record(config, resumed) if mesh.devices.is_chief else {}
        self._frozen = {name: state[name] for name in frozen}
        self._state = state = {name: variable for name, variable in state.items() if name not in frozen}
        self._thread = ThreadPoolExecutor(1, "save")
        self._pending: Future | None = None
        # A snapshot is written in the background, except from a CPU to a local disk, where writing is as quick.
        is_slow = mesh.devices.kind != "CPU" or files.is_url(config.model_path)
        size = sum(4 * math.prod(variable.sharding.shape) for variable in state.values())
        self._writes_later = is_slow and mesh.devices.processes == 1 and 4 * size < host_memory()

    def save(self, progress: Progress, after: Future | None = None, only_best: bool = False) -> None:
        """All processes must call it. The checkpoint is complete after `wait`, and not before `after` is.

        `only_best` records that it is saved for its held-out loss alone.
        """
        self.wait()
        mesh, config = self._mesh, self._config
        folder, progress = native.folder_of(config.model_path, progress.step), dataclasses.replace(progress)
        with _together(mesh, folder):
            if mesh.devices.is_chief:
                if native.is_complete(folder):
                    raise OSError("a checkpoint of this step is there already")
                if files.exists(folder):
                    files.remove(folder)  # What a killed run left of this very step.
                files.make_dirs(folder)
                files.open_file(files.join(folder, native.UNFINISHED), "wb").close()
        shared = self._shared if self._shared and self._shared.link_into(folder) else None
        if self._frozen and not mesh.sum_over_processes(shared is not None)[0]:
            with _together(mesh, folder):
                _write(
                    _entries(self._frozen, False), files.join(folder, f"part-{native.FROZEN}-{mesh.local[0]}")
                )
        entries = _entries(self._state, on_host=self._writes_later)
        if not self._writes_later:
            with _together(mesh, folder):
                _write(entries, files.join(folder, f"part-{mesh.local[0]}"))
            entries = {}

        def finish() -> None:
            with _together(None, folder):
                _write(entries, files.join(folder, "part"))
                if shared:
                    shared.copy_into(folder)
                elif self._frozen:
                    _merge_parts(folder, f"part-{native.FROZEN}", native.FROZEN)
                _merge_parts(folder, "part", native.BUNDLE)
                if self._tokenizer:
                    self._tokenizer.save(folder)
                if after:
                    after.result()
                types = shared.types if shared else _types_of(self._frozen)
                more = self._start | ({native.FROZEN: types} if types else {})
                more |= {"only_best": True} if only_best else {}
                saved = _write_marker(folder, self._frozen | self._state, config, progress, more)
                self._shared = SharedBundle.after(saved, shared) if types else None
                files.remove(files.join(folder, native.UNFINISHED))

        if mesh.devices.is_chief:
            self._pending = self._thread.submit(finish)

    def then(self, action: Callable[[], None]) -> None:
        """Runs `action` in the background once the last save is complete, and not at all if that fails."""
        earlier = self._pending or runtime.finished(None)

        def run() -> None:
            earlier.result()
            action()

        self._pending = self._thread.submit(run)

    def wait(self, only_if_done: bool = False) -> None:
        """Raises whatever went wrong with the last save."""
        if self._pending and (self._pending.done() or not only_if_done):
            pending, self._pending = self._pending, None
            pending.result()


@functools.cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "tensorflow": tf.__version__}
    for package in "gpt-mesh", "mesh-tensorflow", "tokenizers", "numpy":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


@contextlib.contextmanager
def _together(mesh: Mesh | None, folder: str) -> Iterator[None]:
    """Waits for all of the mesh's processes to finish the block. If one fails, all do, and no part is left."""
    reason = None
    try:
        yield
    except OSError as error:
        reason = error.strerror or str(error)
    except tf.errors.OpError as error:
        reason = reason_of(error)
    except InputError as error:
        reason = f"it would not load: {str(error).rstrip('.')}"
    if mesh.sum_over_processes(reason is not None)[0] if mesh else reason:
        if not native.is_complete(folder):
            with contextlib.suppress(OSError):
                files.remove(folder)
        raise RunError(
            f"{folder}: could not be written ({reason or 'on another host'}). Earlier checkpoints are intact: "
            "free some space or fix the folder, and run the same command again."
        )


def _entries(state: State, on_host: bool) -> Entries:
    """This process's pieces, by the host that has them. An update leaves a value that is held here as it is."""
    entries: Entries = defaultdict(list)
    for name, variable in state.items():
        shape = variable.sharding.layer.shape
        for each, region, value in variable.stored(name, on_host):
            value = tf.bitcast(value, tf.int16) if value.dtype == tf.float16 else value  # See the reader.
            for piece, part in _pieces(region, value):
                entries[host_of(value)].append(Piece(each, shape, piece, part))
    return entries


def _write(entries: Entries, prefix: str) -> None:
    jobs = [job for host, pieces in entries.items() for job in _jobs(host, pieces, files.is_url(prefix))]
    for written in wait([_WRITERS.submit(job, f"{prefix}-{index}") for index, job in enumerate(jobs)]).done:
        written.result()


def _jobs(host: str, pieces: list[Piece], to_bucket: bool) -> list[Callable[[str], None]]:
    """Each writes some of a host's pieces to the bundle that it is given."""
    # A large state goes into several files at once, since checksums and copying each keep a core busy.
    is_large = sum(math.prod(piece.value.shape) for piece in pieces) > PIECE_ELEMENTS
    count = min(len(pieces), runtime.cores(), 8) if is_large else 1
    is_here = tf.DeviceSpec.from_string(host).job == "localhost" and all(
        p.value.device == host for p in pieces
    )
    if is_large and is_here and not to_bucket and all(p.value.dtype == tf.float32 for p in pieces):
        queue, kinds = deque(pieces), [True] * _DIRECT_WRITERS + [False] * max(1, count - 1)
        return [functools.partial(local_bundle.write, queue, is_direct=kind) for kind in kinds]
    return [functools.partial(_write_on_host, host, pieces[index::count]) for index in range(count)]


def _write_on_host(host: str, pieces: list[Piece], prefix: str) -> None:
    with tf.device(host):
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=[piece.name for piece in pieces],
            shape_and_slices=[native.slice_spec(piece.shape, piece.region) for piece in pieces],
            tensors=[piece.value for piece in pieces],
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


def _merge_parts(folder: str, prefix: str, bundle: str) -> None:
    names = [name for name in files.list_dir(folder) if name.startswith(prefix) and name.endswith(".index")]
    parts = [files.join(folder, name.removesuffix(".index")) for name in names]
    with tf.device("CPU:0"):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts,
            destination_prefix=files.join(folder, bundle),
            delete_old_dirs=False,
        )


def _types_of(state: State) -> dict[str, str]:
    return {
        each: variable.sharding.dtype.name
        for name, variable in state.items()
        for each in names_in(name, variable.sharding.layers)
    }


def _write_marker(
    folder: str, state: State, config: Config, progress: Progress, more: dict[str, Any]
) -> native.Checkpoint:
    """Raises `InputError` instead if the checkpoint would not load."""
    stored: dict[str, dict[str, Any]] = {}
    for name in sorted({*files.list_dir(folder)} - {native.UNFINISHED}):
        path = files.join(folder, name)
        files.sync(path)
        stored[name] = {"bytes": files.size(path)}
        if ".data-" not in name:  # The bundle has a checksum for each piece of these.
            stored[name]["sha256"] = native.sha256(path)
    manifest = {
        "format": native.FORMAT,
        "version": native.VERSION,
        "name": config.name,
        "progress": dataclasses.asdict(progress),
        "config": config.resolved,
        "given": list(config.given),
        "working_folder": os.getcwd(),
        "versions": versions(),
        "files": stored,
        "tensors": {name: list(shape) for name, shape in stored_shapes(state).items()},
        **more,
    }
    manifest["checksum"] = native.checksum(manifest)
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items())
    text = f"{{\n{lines}\n}}\n"
    checkpoint = native.Checkpoint.of(folder, json.loads(text))
    checkpoint.check_indexes()
    files.write_bytes(files.join(folder, native.MARKER), text.encode())
    return checkpoint
