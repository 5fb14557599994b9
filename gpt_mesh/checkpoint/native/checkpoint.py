"""One of our checkpoints as a stored model. docs/checkpoints.md specifies the format."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from gpt_mesh import files
from gpt_mesh.checkpoint.native.reading import (
    BUNDLE,
    DIGESTS,
    FORMAT,
    FROZEN,
    MARKER,
    VERSION,
    checksum,
    index_of,
    is_complete,
    read_bundle,
    refuse_special,
    slice_spec,
)
from gpt_mesh.checkpoint.source import DamagedError, Progress, Source, T, shape_of, whole_region
from gpt_mesh.config.reading import read_json_object
from gpt_mesh.console import ProgressBar, note
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.loading import LocalFolder

# A bundle cannot read slices of float16, so its bits are stored as integers.
_STORED_AS = {"float32": "float32", "bfloat16": "bfloat16", "float16": "int16"}
_MOST_SUCCESSORS = 20

Spares = dict[str, Callable[[], np.ndarray]]  # For each damaged tensor, what gives its whole value.


@dataclass(kw_only=True)
class Checkpoint(Source):
    manifest: dict[str, Any]
    # Finds damaged frozen tensors elsewhere, or raises.
    recover: Callable[["Checkpoint", DamagedError], Spares] | None = None
    spares: Spares = dataclasses.field(default_factory=dict)
    # For one that was chosen from a run's folder: chooses again.
    successor: Callable[[], "Checkpoint | None"] | None = None
    held_in: str | None = None  # Where its bundles stay readable while it is pruned.

    @classmethod
    def open(cls, folder: str) -> "Checkpoint":
        """Checks all files but the frozen ones, whose damage need not be the checkpoint's loss."""
        return cls.of(folder, _read_manifest(folder))

    @classmethod
    def of(cls, folder: str, manifest: dict[str, Any]) -> "Checkpoint":
        try:
            for bundle in BUNDLE, FROZEN:
                refuse_special(files.join(folder, bundle))
            for name, stored in manifest["files"].items():
                if os.path.basename(name) != name:
                    raise DamagedError(
                        f"{files.join(folder, MARKER)}: is damaged; it lists {name!r}, outside its folder."
                    )
                msgspec.convert(stored["bytes"], int)
                if not name.startswith(f"{FROZEN}."):
                    _check_file(files.join(folder, name), stored)
            values = dict(manifest["config"])
            given = manifest.get("given", values)  # Versions 1 and 2 hold no other keys.
            if not set(manifest.get(FROZEN, {}).values()) <= _STORED_AS.keys():
                raise ValueError(FROZEN)
            return cls(
                path=folder,
                # It names the folder of a run that starts from here, so it must not be a path.
                name=re.sub(r"[^\w.-]", "_", manifest["name"]).strip(".") or "model",
                settings={key: values[key] for key in given},
                defaults={key: value for key, value in values.items() if key not in given},
                tokenizer=LocalFolder(folder) if "tokenizer.json" in manifest["files"] else None,
                plugins=msgspec.convert(manifest.get("plugins", {}), dict[str, str]),
                progress=_progress(manifest["progress"]),
                manifest=manifest
                | {
                    "version": msgspec.convert(manifest["version"], int),
                    "tensors": {name: list(shape_of(shape)) for name, shape in manifest["tensors"].items()},
                    FROZEN: manifest.get(FROZEN, {}),
                    DIGESTS: msgspec.convert(manifest.get(DIGESTS, {}), dict[str, str]),
                    "working_folder": os.fspath(manifest["working_folder"]),
                    "origins": msgspec.convert(manifest.get("origins", []), list[str]),
                    "first_seed": msgspec.convert(manifest.get("first_seed"), int | None),
                },
            )
        except InputError:
            raise
        except (
            KeyError,
            TypeError,
            AttributeError,
            ValueError,
            OverflowError,
            FileNotFoundError,
            msgspec.ValidationError,
        ) as error:
            raise DamagedError(f"{files.join(folder, MARKER)}: is damaged ({error!r}).") from None

    def files_of(self, bundle: str) -> list[str]:
        return [name for name in self.manifest["files"] if name.startswith(f"{bundle}.")]

    def check_file(self, name: str) -> None:
        """Raises `DamagedError` unless it has its size and, if it is no data file, its checksum."""
        with self._named():
            _check_file(files.join(self.held_in or self.path, name), self.manifest["files"].get(name, {}))

    def check_indexes(self) -> None:
        """Raises `DamagedError` unless the bundles hold all of each tensor, in its type. It reads no data."""
        tensors, frozen = self.manifest["tensors"], self.manifest[FROZEN]
        for bundle in [BUNDLE, FROZEN] if frozen else [BUNDLE]:
            types = frozen if bundle == FROZEN else dict.fromkeys(tensors.keys() - frozen.keys(), "float32")
            wanted = {name: (_STORED_AS[dtype], tensors[name]) for name, dtype in types.items()}
            size = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in wanted.values())
            data = [
                self.manifest["files"][name]["bytes"] for name in self.files_of(bundle) if ".data-" in name
            ]
            if index_of(prefix := files.join(self.path, bundle)) != wanted or sum(data) != size:
                raise DamagedError(f"{prefix}: lacks a tensor, or a part of one.")

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Reads these tensors, or all. Raises `DamagedError` unless they match their checksums or can be recovered."""

        def read_all(checkpoint: Checkpoint) -> None:
            with ProgressBar("checking", None) as progress:
                for name in names or self.manifest["tensors"]:
                    progress.advance(checkpoint.whole(name).nbytes)

        self._holding(read_all)

    def reading(self, use: Callable[[Source], T]) -> T:
        checkpoint = self
        for _ in range(_MOST_SUCCESSORS):
            try:
                return checkpoint._holding(use)
            except DamagedError:
                if is_complete(checkpoint.path) or not self.successor:
                    raise
                if not ((later := self.successor()) and later._is_like(self)):
                    raise
            note(f"{checkpoint.path} has been removed. Using {later.path}.")
            checkpoint = later
        raise InputError(
            f"{self.path}: is gone, and no later checkpoint stayed long enough to be read. Try again, or "
            "raise the run's keep_checkpoints."
        )

    def reopened(self) -> "Checkpoint":
        return dataclasses.replace(self, held_in=None)

    def has(self, name: str) -> bool:
        return name in self.manifest["tensors"]

    def read(self, name: str, shape: tuple[int, ...], region: tuple[slice, ...]) -> Any:
        if self.manifest["tensors"].get(name) != list(shape):
            raise InputError(
                f"{self.path}: holds no tensor {name} of shape {list(shape)}, which this model needs."
            )
        if name not in self.manifest[FROZEN]:
            return self._read(BUNDLE, name, region, "float32")
        if name not in self.spares:
            try:
                return self._read(FROZEN, name, region, self.frozen_types[name])
            except DamagedError as damage:
                if not (self.recover and is_complete(self.path)):
                    raise
                self.spares.update(self.recover(self, damage))
                if name not in self.spares:  # The fault has passed.
                    raise
        return self.spares[name]()[region]

    def whole(self, name: str) -> np.ndarray:
        shape = self.manifest["tensors"][name]
        return np.asarray(self.read(name, tuple(shape), whole_region(shape)))

    @functools.cached_property
    def frozen_types(self) -> Mapping[str, str]:
        """Those in which the bundle was written. The marker of version 2 has the run's latest precision instead."""
        self.check_file(f"{FROZEN}.index")
        with self._named():
            index = index_of(files.join(self.held_in or self.path, FROZEN))
        names = {stored: name for name, stored in _STORED_AS.items()}
        return self.manifest[FROZEN] | {
            name: names.get(dtype, "float32") for name, (dtype, _) in index.items()
        }

    def _read(self, bundle: str, name: str, region: tuple[slice, ...], dtype: str) -> Any:
        spec = slice_spec(tuple(self.manifest["tensors"][name]), region)
        with self._named():
            value = read_bundle(files.join(self.held_in or self.path, bundle), name, spec, _STORED_AS[dtype])
        if list(value.shape) != [span.stop - span.start for span in region]:
            raise DamagedError(f"{self.path}: is damaged; {name} has another shape than {MARKER} says.")
        return value.numpy().view("float16") if dtype == "float16" else value

    def _holding(self, use: Callable[["Checkpoint"], T]) -> T:
        names = [name for name in files.list_dir(self.path) if name.startswith((f"{BUNDLE}.", f"{FROZEN}."))]
        with files.held(self.path, names) as folder:
            # Pruning takes the marker first. So if that is still there, all files were held in time.
            if is_complete(self.path):
                try:
                    return use(dataclasses.replace(self, held_in=folder))
                except (InputError, OSError):
                    if is_complete(self.path):
                        raise
        raise DamagedError(
            f"{self.path}: is no longer there. A run that is training removes its older checkpoints; "
            "give the run's folder to use the newest."
        )

    def _is_like(self, other: "Checkpoint") -> bool:
        def parts(checkpoint: Checkpoint) -> tuple:
            manifest = checkpoint.manifest
            return (
                manifest["tensors"],
                manifest["files"].get("tokenizer.json"),
                checkpoint.config.model.structure(),
            )

        return parts(self) == parts(other)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        """Makes errors name the checkpoint's own files, not those that are held."""
        try:
            yield
        except DamagedError as error:
            raise DamagedError(str(error).replace(self.held_in or self.path, self.path)) from None


def _progress(stored: dict[str, Any]) -> Progress:
    progress = msgspec.convert(stored, Progress)
    counts = [stored[key] for key in ("step", "position", "tokens", "steps_at_scale")]
    counts += [progress.best_step or 0, progress.evals_since_best, progress.bad_steps]
    counts += [step for step, _ in progress.evaluations]
    if (
        not all(0 <= count < 2**62 for count in counts)
        or not 0 < progress.loss_scale < 1e30
        or (progress.best_step is None) != (progress.best_loss is None)
    ):
        raise ValueError("progress")
    return progress


def _read_manifest(folder: str) -> dict[str, Any]:
    path = files.join(folder, MARKER)
    try:
        manifest = read_json_object(path)
    except InputError as error:
        reason = str(error).removeprefix(f"{path}: ").partition(". ")[0].rstrip(".")
        raise DamagedError(f"{path}: is damaged; it is not the JSON that was written ({reason}).") from None
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION and manifest.get("format") == FORMAT:
        raise InputError(
            f"{path}: has format version {version}, and this release reads up to {VERSION}. Upgrade gpt-mesh."
        )
    if manifest.get("checksum") != checksum(manifest):
        raise DamagedError(f"{path}: is damaged or was edited; its checksum does not match.")
    return manifest


def _check_file(path: str, stored: dict[str, Any]) -> None:
    if not files.is_file(path):
        raise DamagedError(f"{path}: is missing from its checkpoint.")
    if "bytes" in stored and files.size(path) != stored["bytes"]:
        raise DamagedError(
            f"{path}: is damaged; it has {files.size(path):,} bytes instead of {stored['bytes']:,}."
        )
    if "sha256" in stored and sha256(path) != stored["sha256"]:
        raise DamagedError(f"{path}: is damaged; its checksum does not match.")


def digest_of(value: np.ndarray) -> str:
    return hashlib.sha256(value.tobytes()).hexdigest()


def sha256(path: str) -> str:
    digest = hashlib.sha256()
    with files.open_file(path) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
