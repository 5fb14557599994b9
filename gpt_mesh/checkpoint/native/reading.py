"""Reading our checkpoints, and finding them in a run's folder. docs/checkpoints.md specifies the format."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from gpt_mesh import files, runtime
from gpt_mesh.checkpoint.native import bundle_index
from gpt_mesh.checkpoint.source import DamagedError, Progress, Source, shape_of
from gpt_mesh.config.reading import read_json_object
from gpt_mesh.errors import InputError, reason_of

FORMAT, VERSION = "gpt-mesh checkpoint", 3
MARKER = "checkpoint.json"
UNFINISHED = (
    "part-unfinished"  # There during a save. It tells one that was killed from a marker that is lost.
)
BUNDLE, FROZEN = "tensors", "frozen"
# A bundle cannot read slices of float16, so its bits are stored as integers.
_STORED_AS = {"float32": "float32", "bfloat16": "bfloat16", "float16": "int16"}


def folder_of(model_path: str, step: int) -> str:
    return files.join(model_path, f"checkpoint-{step:08d}")


def checkpoint_steps(model_path: str) -> list[int]:
    """Complete or not, oldest first."""
    return sorted(
        int(name[11:])
        for name in files.list_dir(model_path)
        if re.fullmatch(r"checkpoint-(\d{8}|[1-9]\d{8,9})", name)
    )


def checkpoint_folders(model_path: str) -> list[str]:
    return [folder_of(model_path, step) for step in checkpoint_steps(model_path)]


def is_complete(folder: str) -> bool:
    return files.exists(files.join(folder, MARKER))


def has_lost_marker(folder: str) -> bool:
    """Whether a save was finished here, though its marker is gone."""
    names = files.list_dir(folder)
    return not {MARKER, UNFINISHED} & {*names} and any(name.startswith(f"{BUNDLE}.") for name in names)


def checksum(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def slice_spec(shape: tuple[int, ...], region: tuple[slice, ...]) -> str:
    """A region in the notation of TensorFlow's tensor bundle."""
    if all(span.stop - span.start == size for span, size in zip(region, shape, strict=True)):
        return ""
    return (
        " ".join(map(str, shape))
        + " "
        + ":".join(f"{span.start},{span.stop - span.start}" for span in region)
    )


@contextlib.contextmanager
def literal(prefix: str) -> Iterator[str]:
    """Yields a path to the bundle without `*?[`, through a link if need be. TensorFlow reads a path as a pattern."""
    folder, name = os.path.split(prefix)
    if files.is_url(prefix) or not re.search(r"[*?\[]", folder):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as plain:
        os.symlink(os.path.abspath(folder), os.path.join(plain, "link"))
        yield os.path.join(plain, "link", name)


def refuse_special(prefix: str) -> None:
    """Refuses a pipe or a device among a bundle's files, on which TensorFlow would wait for ever."""
    folder, name = os.path.split(prefix)
    for found in [] if files.is_url(prefix) else files.list_dir(folder or "."):
        if found.startswith(f"{name}."):
            files.refuse_special(files.join(folder, found))


def read_bundle(prefix: str, name: str, spec: str = "", dtype: str = "float32") -> Any:
    """Verifies the checksum of whatever it reads."""
    tf = runtime.tensorflow()
    try:
        with literal(prefix) as plain:
            return tf.raw_ops.RestoreV2(
                prefix=plain, tensor_names=[name], shape_and_slices=[spec], dtypes=[dtype]
            )[0]
    except tf.errors.OpError as error:
        if isinstance(error, tf.errors.ResourceExhaustedError | tf.errors.UnavailableError):
            raise  # No fault of the file's.
        raise DamagedError(f"{prefix}: is damaged; {name} cannot be read ({reason_of(error)}).") from None


@dataclass(kw_only=True)
class Checkpoint(Source):
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: str) -> "Checkpoint":
        manifest = _read_manifest(folder)
        try:
            for bundle in BUNDLE, FROZEN:
                refuse_special(files.join(folder, bundle))
            for name, stored in manifest["files"].items():
                _check_file(folder, name, stored)
            values = dict(manifest["config"])
            given = manifest.get("given", values)  # Versions 1 and 2 hold no other keys.
            return cls(
                path=folder,
                # It names the folder of a run that starts from here, so it must not be a path.
                name=re.sub(r"[^\w.-]", "_", manifest["name"]).strip(".") or "model",
                settings={key: values[key] for key in given},
                defaults={key: value for key, value in values.items() if key not in given},
                tokenizer=folder if "tokenizer.json" in manifest["files"] else None,
                progress=_progress(manifest["progress"]),
                manifest=manifest
                | {
                    "tensors": {name: list(shape_of(shape)) for name, shape in manifest["tensors"].items()},
                    FROZEN: {name: _STORED_AS[dtype] for name, dtype in manifest.get(FROZEN, {}).items()},
                    "working_folder": os.fspath(manifest["working_folder"]),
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
            msgspec.ValidationError,
        ) as error:
            raise DamagedError(f"{files.join(folder, MARKER)}: is damaged ({error!r}).") from None

    def verify(self) -> None:
        """Reads every tensor, and raises `DamagedError` unless all match their checksums."""
        for bundle in BUNDLE, FROZEN:
            if f"{bundle}.index" in self.manifest["files"]:
                bundle_index.verify(files.join(self.path, bundle))

    def has(self, name: str) -> bool:
        return name in self.manifest["tensors"]

    def read(self, name: str, shape: tuple[int, ...], region: tuple[slice, ...]) -> Any:
        if self.manifest["tensors"].get(name) != list(shape):
            raise InputError(
                f"{self.path}: holds no tensor {name} of shape {list(shape)}, which this model needs."
            )
        dtype = self.manifest[FROZEN].get(name)
        bundle = files.join(self.path, FROZEN if dtype else BUNDLE)
        value = read_bundle(bundle, name, slice_spec(shape, region), dtype or "float32")
        value = value.numpy().view("float16") if dtype == "int16" else value
        if list(value.shape) != [span.stop - span.start for span in region]:
            raise DamagedError(f"{self.path}: is damaged; {name} has another shape than {MARKER} says.")
        return value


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


def _check_file(folder: str, name: str, stored: dict[str, Any]) -> None:
    if os.path.basename(name) != name:
        raise DamagedError(
            f"{files.join(folder, MARKER)}: is damaged; it lists {name!r}, outside its folder."
        )
    path = files.join(folder, name)
    if not files.is_file(path):
        raise DamagedError(f"{path}: is missing from its checkpoint.")
    if files.size(path) != stored["bytes"]:
        raise DamagedError(
            f"{path}: is damaged; it has {files.size(path):,} bytes instead of {stored['bytes']:,}."
        )
    if "sha256" in stored and _sha256(path) != stored["sha256"]:
        raise DamagedError(f"{path}: is damaged; its checksum does not match.")


def _sha256(path: str) -> str:
    digest = hashlib.sha256()
    with files.open_file(path) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
