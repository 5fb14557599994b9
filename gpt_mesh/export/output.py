"""The folder that an export goes to. Its files appear once all are written, and others' files stay."""

import contextlib
import re
import uuid
from collections.abc import Iterator

from gpt_mesh import files
from gpt_mesh.config.declare import one_of
from gpt_mesh.errors import InputError, RunError, suggest

_TOKENIZER = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|generation_config)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates"
)
_WEIGHTS = {
    "hf": r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    "peft": r"adapter_config\.json|adapter_model\.safetensors",
    "saved_model": r"saved_model\.pb",
    "gguf": r"model\.gguf",
}
# What an export writes, and what would be read together with it if it stayed.
_NAMES = {
    "hf": rf"{_WEIGHTS['hf']}|config\.json|{_TOKENIZER}",
    "peft": rf"{_WEIGHTS['peft']}|{_TOKENIZER}",
    "saved_model": rf"{_WEIGHTS['saved_model']}|fingerprint\.pb|variables|assets|{_TOKENIZER}",
    "gguf": rf"{_WEIGHTS['gguf']}|Modelfile",
}
# Other tools' weights, and our checkpoints and datasets, whose tokenizer an export would replace.
_OTHERS = r"(pytorch|adapter|tf|flax)_model.*\.(bin|h5|msgpack)|(checkpoint|dataset)\.json|tensors\.index"
FORMATS = tuple(_NAMES)
DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
GGUF_DTYPES = DTYPES | {"q8_0": "Q8_0", "q4_0": "Q4_0"}


def stored_type(format: str, dtype: str) -> str:
    if format not in ("hf", "gguf"):
        raise InputError(f"dtype: the format {format} is always float32. Drop the option.")
    if format == "hf" and dtype in tuple(GGUF_DTYPES.keys() - DTYPES.keys()):
        raise InputError(f"dtype: only the format gguf has {dtype}. Choose that format, or another type.")
    return GGUF_DTYPES[one_of("dtype", dtype, tuple(GGUF_DTYPES if format == "gguf" else DTYPES))]


def check(folder: str, format: str, overwrite: bool) -> None:
    if format not in FORMATS:
        raise InputError(f'format: "{format}" is not supported. {suggest(str(format), FORMATS)}')
    if not folder or (files.exists(folder) and not files.is_dir(folder)):
        raise InputError(f'"{folder}" is not a folder. Give a new or an existing one to export to.')
    # These may be the only copy of another model, or an adapter's base, so they are never replaced.
    others = [_OTHERS, *(names for other, names in _WEIGHTS.items() if other != format)]
    others += [r"config\.json"] * (format == "peft")  # With it, the folder would not be taken for an adapter.
    if found := [name for name in files.list_dir(folder) if re.fullmatch("|".join(others), name)]:
        raise InputError(
            f"{folder}: holds {', '.join(found[:5])}, which an export as {format} would be mixed up with. Choose "
            "another folder, or empty this one."
        )
    if (taken := _in_the_way(folder, format)) and not overwrite:
        raise InputError(
            f"{folder}: already holds {', '.join(taken)}. Choose another folder, or replace them with "
            "--overwrite (in Python, overwrite=True)."
        )


@contextlib.contextmanager
def staged(folder: str, format: str) -> Iterator[str]:
    """Yields a place to write to. If that goes well, its files replace those of an earlier export."""
    staging = files.join(folder, f"export-{uuid.uuid4().hex[:8]}.partial")
    try:
        files.make_dirs(staging)
        yield staging
        for name in _in_the_way(folder, format):
            files.remove(files.join(folder, name))
        _move(staging, folder)
    except OSError as error:
        raise RunError(
            f"{folder}: could not be written ({error.strerror or error}). Free some space or choose another folder."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            files.remove(staging)


def _in_the_way(folder: str, format: str) -> list[str]:
    return [name for name in files.list_dir(folder) if re.fullmatch(_NAMES[format], name)]


def _move(source: str, target: str) -> None:
    """Moves a folder's files one by one, since a bucket cannot rename a folder."""
    files.make_dirs(target)
    for name in files.list_dir(source):
        path = files.join(source, name)
        if files.is_dir(path):
            _move(path, files.join(target, name))
        else:
            files.sync(path)
            files.rename(path, files.join(target, name))
