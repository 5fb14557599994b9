"""Finding a tokenizer by name, file or folder, and reading its side files as transformers does."""

import contextlib
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import tokenizers

from gpt_mesh import files
from gpt_mesh.errors import InputError
from gpt_mesh.text.tokenizer import END_OF_TEXT, Tokenizer, byte_level, bytes_tokenizer

# A file's content by its name, or None where the folder or repository has no such file.
_Fetch = Callable[[str], bytes | None]

GPT2_EOS_ID = 50256
_GPT2_REPOSITORY = "openai-community/gpt2"
_USUAL_EOS_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>", "[SEP]")
_FORMS = (
    "Use gpt2, bytes, a hub name, a tokenizer.json, or a folder with one or with vocab.json and merges.txt."
)


def load_tokenizer(spec: str) -> Tokenizer:
    """Loads `gpt2`, `bytes`, a hub name, `hf:NAME`, a `tokenizer.json`, or a tokenizer's folder."""
    spec = str(spec)
    if spec == "bytes":
        return bytes_tokenizer()
    if spec.removeprefix("hf:") in ("gpt2", _GPT2_REPOSITORY):
        return _gpt2()
    if spec.startswith("hf:"):
        return _from_hub(spec.removeprefix("hf:"))
    path = os.path.expanduser(spec)
    if files.is_dir(path):
        return _assemble(spec, _folder(path))
    if files.exists(path):
        return _from_file(path)
    if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec) and not spec.lower().endswith(".json"):
        return _from_hub(spec)
    raise InputError(f'tokenizer: "{spec}" does not exist. {_FORMS}')


@functools.cache
def _gpt2() -> Tokenizer:
    content = _hub_file(_GPT2_REPOSITORY, "tokenizer.json")
    if content is None:
        raise InputError(
            "tokenizer: gpt2 could not be downloaded from the Hugging Face hub. Check the connection, "
            "or give the path of a tokenizer.json, or use bytes, which needs no download."
        )
    return _assemble("gpt2", {"tokenizer.json": content}.get)


def _from_hub(name: str) -> Tokenizer:
    fetch = functools.cache(functools.partial(_hub_file, name))
    if fetch("tokenizer.json") is None and fetch("vocab.json") is None:
        raise InputError(
            f'tokenizer: "{name}" is not a file or folder, and the hub gave no tokenizer.json for '
            f"it. Check the name, the connection and, for a gated model, HF_TOKEN. {_FORMS}"
        )
    return _assemble(name, fetch)


def _hub_file(repository: str, name: str) -> bytes | None:
    import huggingface_hub

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # The cached copy comes first: it is quick, works offline, and keeps a run's ids from changing.
        path = huggingface_hub.try_to_load_from_cache(repository, name)
        path = path or huggingface_hub.hf_hub_download(repository, name)
    except Exception:  # Each version of the client raises its own HTTP library's errors.
        return None
    return files.read_bytes(path) if isinstance(path, str) else None


def _folder(folder: str) -> _Fetch:
    names = files.list_dir(folder)

    def fetch(name: str) -> bytes | None:
        # LiBai and gpt-neo put a word in front: gpt2-vocab.json, byte-level-bpe.tokenizer.json.
        prefixed = [found for found in names if found.endswith((f"-{name}", f".{name}")) and found[0] != "."]
        matches = [name] if name in names else prefixed
        if len(matches) > 1:
            raise InputError(f"tokenizer: {folder} holds {' and '.join(matches)}. Name one of them.")
        return files.read_bytes(files.join(folder, matches[0])) if matches else None

    return fetch


def _from_file(path: str) -> Tokenizer:
    folder, name = os.path.split(path)
    beside = _folder(folder or ".")
    if name.endswith(("vocab.json", "merges.txt")):
        return _assemble(path, lambda wanted: None if wanted == "tokenizer.json" else beside(wanted))
    if name == "tokenizer.json":
        return _assemble(path, beside)
    return _assemble(path, {"tokenizer.json": files.read_bytes(path)}.get)


def _assemble(name: str, fetch: _Fetch) -> Tokenizer:
    settings = _json(name, fetch, "tokenizer_config.json")
    backend = _backend(name, fetch)
    if isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel) and isinstance(
        settings.get("add_prefix_space"), bool
    ):
        backend.pre_tokenizer.add_prefix_space = settings["add_prefix_space"]
    known = backend.get_added_tokens_decoder()
    for id_, token in sorted(
        (int(key), value) for key, value in settings.get("added_tokens_decoder", {}).items()
    ):
        if id_ not in known:
            backend.add_tokens([tokenizers.AddedToken(**token)])
    eos_token = next((token for token in _eos_candidates(name, fetch, settings, backend) if token), None)
    if eos_token is None:
        raise InputError(
            f'tokenizer: {name} has no end-of-text token. Add "{END_OF_TEXT}" to it, or name one as '
            '"eos_token" in a tokenizer_config.json beside its tokenizer.json.'
        )
    return Tokenizer(backend, settings.get("source_name", name), eos_token)


def _backend(name: str, fetch: _Fetch) -> tokenizers.Tokenizer:
    if (content := fetch("tokenizer.json")) is not None:
        with _reading(name, "tokenizer.json"):
            return tokenizers.Tokenizer.from_str(content.decode(json.detect_encoding(content)))
    vocab, merges = _json(name, fetch, "vocab.json"), fetch("merges.txt")
    if not vocab or merges is None:
        raise InputError(f"tokenizer: {name} holds no tokenizer. {_FORMS}")
    added = _json(name, fetch, "added_tokens.json")
    with _reading(name, "vocab.json and merges.txt"):
        lines = merges.decode("utf-8-sig").splitlines()
        pairs = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
        backend = byte_level(tokenizers.models.BPE(vocab, pairs))  # type: ignore[arg-type]
        backend.add_tokens(sorted(added, key=added.__getitem__))
    return backend


def _eos_candidates(
    name: str, fetch: _Fetch, settings: dict[str, Any], backend: tokenizers.Tokenizer
) -> Iterator[str | None]:
    """Lazily, since each file of a hub repository is a request."""

    def named_in(stored: dict[str, Any]) -> str | None:
        token = stored.get("eos_token")
        return token.get("content") if isinstance(token, dict) else token

    yield named_in(settings)
    yield named_in(_json(name, fetch, "special_tokens_map.json"))
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    yield from (token for token in _USUAL_EOS_TOKENS if token in added)
    yield from (token for token in _USUAL_EOS_TOKENS if backend.token_to_id(token) is not None)
    eos_id = _json(name, fetch, "config.json").get("eos_token_id")
    yield backend.id_to_token(eos_id) if isinstance(eos_id, int) and eos_id >= 0 else None


def _json(name: str, fetch: _Fetch, file: str) -> dict[str, Any]:
    content = fetch(file)
    with _reading(name, file):
        return {} if content is None else dict(json.loads(content))


@contextlib.contextmanager
def _reading(name: str, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise InputError(f"tokenizer: {name} is not a valid {file} ({error}). {_FORMS}") from None
