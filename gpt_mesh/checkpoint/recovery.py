"""Finding damaged frozen weights again, in the model that they came from."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from gpt_mesh.checkpoint import adapters, native, origins, vocabulary
from gpt_mesh.checkpoint.source import DamagedError, Source, whole_region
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

_Values = Callable[[str], np.ndarray]  # A whole tensor by its name.


def recover(
    checkpoint: native.Checkpoint, damage: DamagedError, open_model: Callable[..., Source]
) -> native.Spares:
    """Raises `DamagedError` unless another model, or the seed, gives the weights that were stored."""
    types, digests = dict(checkpoint.manifest[native.FROZEN]), checkpoint.manifest[native.DIGESTS]
    plain, intact = dataclasses.replace(checkpoint, recover=None, spares={}), {}
    for name in types:
        with contextlib.suppress(DamagedError):
            types[name] = plain.frozen_types[name]
            intact[name] = native.digest_of(plain.whole(name))
    lost = [name for name in types if name not in intact]
    # Version 2 has no digests, so there all that is intact must be the same, and be most of the tensors.
    known = {name: digests.get(name) for name in lost} if digests else intact
    for place, unrounded in _candidates(checkpoint, open_model) if len(known) >= len(lost) else ():
        for earlier in _EARLIER:
            values = functools.lru_cache(1)(functools.partial(_rounded, unrounded, earlier, types))
            with contextlib.suppress(InputError):  # Another shape, or damage of its own.
                if all(native.digest_of(values(name)) == digest for name, digest in known.items()):
                    for name in lost:  # Another checkpoint may share the damaged file.
                        values(name)
                    note(f"{damage} The frozen weights are read from {place}. The next save has a new copy.")
                    return {name: functools.partial(values, name) for name in lost}
    origin = next(iter(origins.of(checkpoint)), None)
    fix = f"put the model that the run started from back at {origin}, or " * bool(origin)
    raise DamagedError(
        f"{damage} No model with the same frozen weights was found: {fix}"
        f"copy the files {native.FROZEN}.* from a backup."
    )


def _candidates(
    checkpoint: native.Checkpoint, open_model: Callable[..., Source]
) -> Iterator[tuple[str, _Values]]:
    config, tuning = checkpoint.config, adapters.stored_tuning(checkpoint)
    parameters = parameters_of(config.model, Storage(Layout(), tuning=tuning).graph(config.model.vocab_size))

    def value(source: Source | None, name: str) -> np.ndarray:
        if name not in parameters:
            raise DamagedError(name)
        if source and source.has(name):
            shape = parameters[name].shape
            return np.asarray(source.read(name, shape, whole_region(shape)))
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
            source = adapters.for_tuning(vocabulary.Grown.of(source), tuning)
        except InputError:
            continue
        yield path, functools.partial(value, source)
    yield "the run's seed", functools.partial(value, None)


def _rounded(values: _Values, earlier: tuple[str, ...], types: dict[str, str], name: str) -> np.ndarray:
    value, is_vector = values(name), name.endswith(("gain", "bias"))
    for dtype in (*(() if is_vector else earlier), types[name]):
        value = value.astype(np.float32).astype(_TYPES[dtype])
    return value
