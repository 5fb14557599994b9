"""Finding our checkpoints in a run's folder, and reading a tensor bundle."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from gpt_mesh import files
from gpt_mesh.checkpoint.source import DamagedError
from gpt_mesh.errors import reason_of
from gpt_mesh.host import runtime

FORMAT, VERSION = "gpt-mesh checkpoint", 3
MARKER = "checkpoint.json"
# This file is there during a save, so that a killed save is not taken for a checkpoint that lost its marker.
UNFINISHED = "part-unfinished"
BUNDLE, FROZEN, DIGESTS = "tensors", "frozen", "frozen_sha256"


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


def index_of(prefix: str) -> dict[str, tuple[str, list[int]]]:
    """The type and the shape of each tensor in a bundle."""
    with _opened(prefix, "its index") as plain:
        reader = runtime.tensorflow().compat.v1.train.NewCheckpointReader(plain)
    shapes = reader.get_variable_to_shape_map()
    return {name: (dtype.name, shapes[name]) for name, dtype in reader.get_variable_to_dtype_map().items()}


def read_bundle(prefix: str, name: str, spec: str = "", dtype: str = "float32") -> Any:
    """Verifies the checksum of whatever it reads."""
    with _opened(prefix, name) as plain:
        return runtime.tensorflow().raw_ops.RestoreV2(
            prefix=plain, tensor_names=[name], shape_and_slices=[spec], dtypes=[dtype]
        )[0]


@contextlib.contextmanager
def _opened(prefix: str, what: str) -> Iterator[str]:
    errors = runtime.tensorflow().errors
    try:
        with literal(prefix) as plain:
            yield plain
    except (errors.ResourceExhaustedError, errors.UnavailableError):
        raise  # No fault of the file's.
    except errors.OpError as error:
        raise DamagedError(f"{prefix}: is damaged; {what} cannot be read ({reason_of(error)}).") from None
