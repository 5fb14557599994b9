"""Getting damaged frozen weights back from where they came from. The stored checksums decide what is the same."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from gpt_mesh import files
from gpt_mesh.checkpoint import adapters, native, origins, vocabulary
from gpt_mesh.checkpoint.native import bundle_index
from gpt_mesh.checkpoint.native.bundle_index import Stored
from gpt_mesh.checkpoint.source import DamagedError, Source
from gpt_mesh.config.layout import Layout
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.mesh.hardware import host_cpu
from gpt_mesh.mesh.programs import Mesh
from gpt_mesh.model import parameters_of
from gpt_mesh.placement import PlacedModel, Storage

_TYPES: dict[str, Any] = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
# The precisions that a run may have had, and rounded its matrices to, before it wrote a bundle.
_EARLIER = [(), ("bfloat16",), ("float16",), ("float16", "bfloat16"), ("bfloat16", "float16")]
_CHUNK_BYTES = 1 << 22

Values = Callable[[str], np.ndarray]  # A whole tensor by its name.


def recover(
    checkpoint: native.Checkpoint, damage: DamagedError, open_model: Callable[..., Source]
) -> native.Frozen:
    """Raises `DamagedError` unless another model, or the seed, gives exactly what was stored."""
    try:
        checkpoint.check_file(f"{native.FROZEN}.index")
        pieces = checkpoint.pieces(native.FROZEN)
    except DamagedError:
        pieces = []
    types = checkpoint.manifest[native.FROZEN] | {piece.name: piece.dtype for piece in pieces}
    bad = list(bundle_index.damaged(pieces))
    if pieces and not bad:  # Another process has just mended it.
        return native.Frozen(types, {})
    names = list(dict.fromkeys(piece.name for piece in bad) or types)
    for place, unrounded in _candidates(checkpoint, open_model):
        for earlier in _EARLIER:
            values = functools.lru_cache(1)(functools.partial(_rounded, unrounded, earlier, types))
            try:
                is_same = _match(values, names, pieces) if pieces else _fill_files(values, names, checkpoint)
            except InputError:  # Another shape, or damage of its own.
                break
            if is_same:
                is_mended = bool(pieces) and _mend(checkpoint.path, bad, values)
                note(f"{damage} The frozen weights are {'restored' if is_mended else 'read'} from {place}.")
                return native.Frozen(types, {name: functools.partial(values, name) for name in names})
    origin = next(iter(origins.of(checkpoint)), None)
    fix = f"put the model that the run started from back at {origin}, or " * bool(origin)
    raise DamagedError(
        f"{damage} No model with the same frozen weights was found: {fix}"
        f"copy the files {native.FROZEN}.* from a backup."
    )


def _candidates(
    checkpoint: native.Checkpoint, open_model: Callable[..., Source]
) -> Iterator[tuple[str, Values]]:
    config, tuning = checkpoint.config, adapters.stored_tuning(checkpoint)
    parameters = parameters_of(config.model, Storage(Layout(), tuning=tuning).graph(config.model.vocab_size))

    def value(source: Source | None, name: str) -> np.ndarray:
        if name not in parameters:
            raise DamagedError(name)
        if source and source.has(name):
            shape = parameters[name].shape
            return np.asarray(source.read(name, shape, tuple(slice(0, size) for size in shape)))
        mesh = Mesh(host_cpu(), Layout())  # Compiled as in a run, or the draws' last bits would differ.
        model = PlacedModel(config.model, mesh, Storage(mesh.layout), "float32", {name: parameters[name]})
        model.initialize(origins.seed_of(checkpoint), [name])
        return model.whole(name)

    # Where there are no hard links, the run's other checkpoints have copies of their own.
    others = native.checkpoint_folders(os.path.dirname(checkpoint.path) or ".")
    for path in [*origins.models(origins.of(checkpoint)), *reversed(others)]:
        try:
            # A checkpoint is opened plainly, so that it does not look for its own frozen weights in turn.
            source = (
                native.Checkpoint.open(path) if native.is_complete(path) else open_model(path, None, config)
            )
            source = adapters.for_tuning(vocabulary.grown(source, config.model.vocab_size), tuning)
        except InputError:
            continue
        yield path, functools.partial(value, source)
    yield "the run's seed", functools.partial(value, None)


def _rounded(values: Values, earlier: tuple[str, ...], types: dict[str, str], name: str) -> np.ndarray:
    value, is_vector = values(name), name.endswith(("gain", "bias"))
    for dtype in (*(() if is_vector else earlier), types[name]):
        value = value.astype(np.float32).astype(_TYPES[dtype])
    return value


def _match(values: Values, names: list[str], pieces: list[Stored]) -> bool:
    by_name = defaultdict(list)
    for piece in pieces:
        by_name[piece.name].append(piece)
    return all(bundle_index.crc_of(_content(values, x)) == x.crc for name in names for x in by_name[name])


def _content(values: Values, piece: Stored) -> bytes:
    return values(piece.name)[piece.region].tobytes()


def _fill_files(values: Values, names: list[str], checkpoint: native.Checkpoint) -> bool:
    """Whether the data files hold these tensors. Only the index knows their order, so 16-bit words are counted."""
    counts = np.zeros(1 << 16, np.int64)

    def count(content: bytes) -> np.ndarray:
        return np.bincount(np.frombuffer(content, np.uint16, len(content) // 2), minlength=len(counts))

    for name in checkpoint.files_of(native.FROZEN):
        if ".data-" in name:
            checkpoint.check_file(name)
            with files.open_file(files.join(checkpoint.path, name)) as file:
                while chunk := file.read(_CHUNK_BYTES):
                    counts += count(chunk)
    for name in names:
        content = values(name).tobytes()
        for start in range(0, len(content), _CHUNK_BYTES):
            counts -= count(content[start : start + _CHUNK_BYTES])
        if counts.min() < 0:
            return False
    return not counts.any()


def _mend(folder: str, bad: list[Stored], values: Values) -> bool:
    """Writes the right bytes back in place, which mends every checkpoint that links to the file."""
    with contextlib.suppress(OSError):  # On a bucket or a disk that is only read, the damage stays.
        for piece in bad:
            path = os.path.join(folder, os.path.basename(piece.path))
            if files.is_url(path) or os.path.islink(path) or piece.offset > os.path.getsize(path):
                return False
            with open(path, "r+b") as file:
                file.seek(piece.offset)
                file.write(_content(values, piece))
                file.flush()
                os.fsync(file.fileno())
        return True
    return False
