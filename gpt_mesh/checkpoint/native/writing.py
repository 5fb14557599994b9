"""Writing checkpoints. Each process stores its own slices; the first one then writes the marker."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh import files, plugins
from gpt_mesh.checkpoint import native, origins
from gpt_mesh.checkpoint.native.sharing import SharedBundle
from gpt_mesh.checkpoint.source import Progress, whole_region
from gpt_mesh.config import Config
from gpt_mesh.errors import InputError, RunError, reason_of
from gpt_mesh.host import runtime
from gpt_mesh.mesh.programs import Mesh, State
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.variables import Region, host_of, names_in, stored_shapes
from gpt_mesh.tokenizer import Tokenizer

# Tensors are stored in pieces of at most this size, so that any mesh can read its slices and little more.
PIECE_ELEMENTS = 1 << 23
_COPIED_ELEMENTS = 1 << 26
# The threads are kept between saves: each new one would leave a buffer of 8 MB in another of malloc's arenas.
_WRITERS = ThreadPoolExecutor(256, "write")


class _Entry(NamedTuple):
    name: str
    spec: str  # Its region of the whole tensor, in the bundle's notation.
    value: tf.Tensor


_Entries = dict[str, list[_Entry]]  # By the host that holds them.


class Originals(NamedTuple):
    """Frozen tensors that the devices hold only quantized. They are stored as their model has them."""

    shapes: dict[str, tuple[int, ...]]
    read: Callable[[str], np.ndarray]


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
        in_background: bool = False,
        originals: Originals | None = None,
    ) -> None:
        """The `frozen` variables are written once. Later checkpoints link to those files, or to `resumed`'s.

        `in_background` writes a snapshot while training goes on, which takes the state's memory once more.
        """
        self._mesh, self._config, self._tokenizer = mesh, config, tokenizer
        self._shared = SharedBundle.of(resumed) if frozen and resumed and mesh.devices.is_chief else None
        self._start = origins.record(config, resumed) if mesh.devices.is_chief else {}
        self._frozen, self._originals = {name: state[name] for name in frozen}, originals
        self._state = {name: variable for name, variable in state.items() if name not in frozen}
        self._thread = ThreadPoolExecutor(1, "save")
        self._pending: Future | None = None
        self._writes_later = in_background and mesh.devices.processes == 1

    def save(self, progress: Progress, after: Future | None = None, only_best: bool = False) -> None:
        """All processes must call it. The checkpoint is complete after `wait`, and not before `after` is.

        `only_best` records that it is saved for its held-out loss alone.
        """
        self.wait()
        mesh, config = self._mesh, self._config
        folder = native.folder_of(config.model_path, progress.step)
        with _together(mesh, folder):
            if mesh.devices.is_chief:
                if native.is_complete(folder):
                    raise OSError("a checkpoint of this step is there already")
                if files.exists(folder):
                    files.remove(folder)  # What a killed run left of this very step.
                files.make_dirs(folder)
                files.open_file(files.join(folder, native.UNFINISHED), "wb").close()
        shared = self._shared if self._shared and self._shared.link_into(folder) else None
        types = _types_of(self._frozen)
        if self._frozen and not mesh.sum_over_processes(shared is not None)[0]:
            with _together(mesh, folder):
                _write(
                    _entries(self._frozen, False), files.join(folder, f"part-{native.FROZEN}-{mesh.local[0]}")
                )
                if self._originals and mesh.devices.is_chief:
                    types |= _copy(self._originals, files.join(folder, f"part-{native.FROZEN}-original"))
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
                frozen = {native.FROZEN: types} if self._frozen else {}
                more = self._start | (shared.fields if shared else frozen)
                more |= {"only_best": True} if only_best else {}
                shapes = stored_shapes(self._frozen | self._state) | (
                    self._originals.shapes if self._originals else {}
                )
                saved = _write_marker(folder, shapes, config, progress, more)
                self._shared = SharedBundle.after(saved, shared) if self._frozen else None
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


def _entries(state: State, on_host: bool) -> _Entries:
    """This process's share. An update copies a variable whose value is held here, so this is a snapshot."""
    entries: _Entries = defaultdict(list)
    for name, variable in state.items():
        for each, region, value in variable.stored(name, on_host):
            entries[host_of(value)] += _entries_of(each, variable.sharding.layer.shape, region, value)
    return entries


def _entries_of(name: str, shape: tuple[int, ...], region: Region, value: tf.Tensor) -> list[_Entry]:
    value = tf.bitcast(value, tf.int16) if value.dtype == tf.float16 else value  # See the reader.
    return [_Entry(name, native.slice_spec(shape, piece), part) for piece, part in _pieces(region, value)]


def _copy(originals: Originals, prefix: str) -> dict[str, str]:
    """Writes them a few at a time, and returns their types."""
    types, waiting = {}, list[_Entry]()
    for left, (name, shape) in enumerate(originals.shapes.items(), 1 - len(originals.shapes)):
        value = originals.read(name)
        with tf.device("CPU:0"):
            value = tf.constant(value if value.itemsize == 2 else value.astype(np.float32))
        types[name] = value.dtype.name
        waiting += _entries_of(name, shape, whole_region(shape), value)
        if not left or sum(math.prod(entry.value.shape) for entry in waiting) >= _COPIED_ELEMENTS:
            _write({"CPU:0": waiting}, f"{prefix}-{len(types)}")
            waiting = []
    return types


def _write(entries: _Entries, prefix: str) -> None:
    def write(host: str, some: list[_Entry], path: str) -> None:
        names, specs, values = zip(*some, strict=True)
        with tf.device(host):
            tf.raw_ops.SaveV2(prefix=path, tensor_names=names, shape_and_slices=specs, tensors=values)

    jobs: list[Future] = []
    for host, own in entries.items():
        # A large state goes into several files at once, since checksums and copying each keep a core busy.
        is_large = sum(math.prod(entry.value.shape) for entry in own) > PIECE_ELEMENTS
        count = min(len(own), runtime.cores(), 8) if is_large else 1
        for index in range(count):
            jobs.append(_WRITERS.submit(write, host, own[index::count], f"{prefix}-{len(jobs)}"))
    for job in wait(jobs).done:
        job.result()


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
    folder: str, shapes: dict[str, tuple[int, ...]], config: Config, progress: Progress, more: dict[str, Any]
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
        "tensors": {name: list(shape) for name, shape in shapes.items()},
        **({"plugins": named} if (named := plugins.files_of(config.model)) else {}),
        **more,
    }
    checkpoint = native.Checkpoint.of(folder, json.loads(json.dumps(manifest)))
    checkpoint.check_indexes()
    if native.FROZEN in manifest and not manifest.get(native.DIGESTS):
        # With these, damaged frozen weights can be recognized in the model that they came from.
        digests = {name: native.digest_of(checkpoint.whole(name)) for name in manifest[native.FROZEN]}
        manifest[native.DIGESTS] = checkpoint.manifest[native.DIGESTS] = digests
    manifest["checksum"] = native.checksum(manifest)
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items())
    files.write_bytes(files.join(folder, native.MARKER), f"{{\n{lines}\n}}\n".encode())
    return checkpoint
