"""`dataset.json`: a gpt-neo dataset config that also lists each shard with its index and checksums."""

import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from gpt_mesh import files
from gpt_mesh.config import limits
from gpt_mesh.config.reading import check_depth
from gpt_mesh.data.formats import llmc, tfrecord
from gpt_mesh.data.formats.token_file import TokenFile, block_reader, damaged
from gpt_mesh.errors import InputError

VERSION = 1
NAME = "dataset.json"
SplitName = Literal["train", "eval"]
SPLITS: tuple[SplitName, ...] = ("train", "eval")
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class Shard(msgspec.Struct):
    file: str
    bytes: Count
    tokens: Count
    max_id: Count
    sha256: str
    blocks: list[tuple[Count, Count, Count]]  # The bytes, tokens and CRC-32C of each.

    def __post_init__(self) -> None:
        if {"", ".."} & set(self.file.replace("\\", "/").split("/")) or not self.file.isprintable():
            raise ValueError(f"the shard {self.file!r} is not inside its folder")
        size, tokens, _ = map(sum, zip(*self.blocks, strict=True))
        if not self.tokens == tokens <= size <= self.bytes:
            raise ValueError(f"the blocks of {self.file} do not add up")


class _Counts(msgspec.Struct):
    documents: Count


class Manifest(msgspec.Struct):
    """The keys that reading needs. `values` holds all of them."""

    path: str
    values: dict[str, Any]
    name: str
    format: Literal["tfrecord", "bin"]
    n_vocab: Annotated[int, msgspec.Meta(le=limits.VOCABULARY)]
    eos_id: Count
    tokenizer: dict[str, Any]
    splits: Annotated[dict[SplitName, _Counts], msgspec.Meta(min_length=2)]
    shards: Annotated[dict[SplitName, list[Shard]], msgspec.Meta(min_length=2)]
    opening: list[Count] = []

    def __post_init__(self) -> None:
        if self.eos_id >= self.n_vocab:
            raise ValueError("eos_id is out of range")
        if any(id_ >= self.n_vocab for id_ in self.opening):
            raise ValueError("opening is out of range")

    def open(self, shards: list[Shard]) -> list[TokenFile]:
        """Checks that the shards are there at their full size, and reads none of them."""
        with ThreadPoolExecutor(16 if files.is_url(self.path) else 1) as pool:
            return list(pool.map(self._open, shards))

    def _open(self, shard: Shard) -> TokenFile:
        path = files.join(os.path.dirname(self.path), shard.file)
        try:
            if (size := files.size(path)) != shard.bytes:
                raise damaged(path, f"it has {size:,} bytes, and {self.path} says {shard.bytes:,}")
        except OSError:
            raise damaged(path, f"it is missing, though {self.path} lists it") from None
        if self.format == "tfrecord":
            read = block_reader(path, np.array(shard.blocks), tfrecord.decode)
        else:
            decode = functools.partial(np.frombuffer, dtype=llmc.dtype_for(self.n_vocab))
            read = block_reader(path, np.array(shard.blocks), decode, llmc.HEADER_BYTES)
        return TokenFile(path, self.format, shard.tokens, read, shard.sha256, shard.max_id)


def read_manifest(path: str) -> Manifest:
    content = files.read_limited(path, limits.DATASET_INDEX_BYTES)
    try:
        values = json.loads(content)
        check_depth(values | {"shards": None})  # The shards' type bounds their depth.
        if (version := values["version"]) == VERSION:
            return msgspec.convert(values | {"path": path, "values": values}, Manifest)
    except (msgspec.ValidationError, ValueError, KeyError, TypeError, RecursionError) as error:
        problem = f"no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: is damaged ({problem}). Copy it again, or tokenize again.") from None
    raise InputError(f"{path}: has format version {version!r}, and not {VERSION}. Upgrade gpt-mesh.")


def manifests_in(folder: str) -> list[Manifest]:
    """A folder has several when gpt-neo's tool has written to it under several names."""
    paths = [files.join(folder, name) for name in files.list_dir(folder) if not name.startswith(".")]
    return [read_manifest(path) for path in paths if is_manifest(path)]


def is_manifest(path: str) -> bool:
    """Whether the file names gpt-mesh as its writer. People's own corpora are called dataset.json too."""
    if not f".{os.path.basename(path)}".endswith(f".{NAME}") or not files.is_file(path):
        return False
    with files.open_file(path) as file:
        edges = file.read(4096)
        file.seek(max(0, files.size(path) - 4096))  # In case an editor has sorted the keys.
        edges += file.read()
    return b'"writer":"gpt-mesh"' in b"".join(edges.replace(b"\0", b"").split())


def to_json(values: dict[str, Any], shards: dict[SplitName, list[Shard]]) -> bytes:
    """Indented for people, but for the shards, which take one line each."""
    lists = []
    for split in SPLITS:
        lines = [f"\n      {msgspec.json.encode(shard).decode()}" for shard in shards[split]]
        lists.append(f'    "{split}": [{",".join(lines)}\n    ]')
    top = json.dumps(values, indent=2).removesuffix("\n}")
    return (top + ',\n  "shards": {\n' + ",\n".join(lists) + "\n  }\n}\n").encode()
