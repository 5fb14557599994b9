"""Finding a tokenizer by name, file or folder, and reading its side files as transformers does."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tokenizers

from gpt_mesh import files, hub
from gpt_mesh.config import limits
from gpt_mesh.config.reading import check_depth
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.conventions import DEFAULT, RECORD, TOOL_USE, VERSION
from gpt_mesh.tokenizer.tokenizer import END_OF_TEXT, Tokenizer, as_input_error, byte_level, bytes_tokenizer

# A file's content by its name, or None where the folder or repository has no such file.
_Fetch = Callable[[str], bytes | None]

GPT2_EOS_ID = 50256
_GPT2_REPOSITORY = "openai-community/gpt2"
_USUAL_EOS_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>", "[SEP]")
_TEMPLATES = "additional_chat_templates"
_GENERATION_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_FORMS = (
    "Use gpt2, bytes, a hub name, a tokenizer.json, or a folder with one or with vocab.json and merges.txt."
)


class LocalFolder(str):
    """The path of a stored model. It is never taken for a name, and so never sent to the hub."""


def load_tokenizer(spec: str) -> Tokenizer:
    """Loads `gpt2`, `bytes`, a hub name, `hf:NAME`, a `tokenizer.json`, or a tokenizer's folder."""
    if isinstance(spec, LocalFolder):
        return _from_stored(str(spec))
    spec = str(spec)
    if spec == "bytes":
        return bytes_tokenizer()
    if spec in ("gpt2", _GPT2_REPOSITORY):
        return _gpt2()
    if spec.removeprefix(hub.PREFIX) in ("gpt2", _GPT2_REPOSITORY):  # The model, with its side files.
        return _assemble("gpt2", functools.partial(_hub_file, _GPT2_REPOSITORY))
    if spec.startswith(hub.PREFIX):
        return _from_hub(spec.removeprefix(hub.PREFIX))
    path = os.path.expanduser(spec)
    if files.is_dir(path):
        return _from_folder(spec, path)
    if files.exists(path):
        return _from_file(path)
    if not hub.is_name(spec) or spec.lower().endswith(".json"):
        raise InputError(f'tokenizer: "{spec}" does not exist. {_FORMS}')
    if files.is_dir(spec.partition("/")[0]):
        raise InputError(
            f'tokenizer: "{spec}" does not exist. Check the path or, for the hub, write {hub.PREFIX}{spec}.'
        )
    return _from_hub(spec)


def _from_folder(name: str, folder: str) -> Tokenizer:
    return _assemble(name, _folder(folder), files.list_dir(files.join(folder, _TEMPLATES)))


def _from_stored(folder: str) -> Tokenizer:
    """A run may prune its checkpoint at any moment. The error's cause tells the caller so."""
    gone = InputError(f"tokenizer: {folder} is no longer there. Put it back, or name another model.")
    try:
        tokenizer = _from_folder(folder, folder)
    except (InputError, OSError):
        if files.is_dir(folder):
            raise
        raise gone from FileNotFoundError(folder)
    if not files.is_dir(folder):  # Its side files may have gone before they were listed.
        raise gone from FileNotFoundError(folder)
    return tokenizer


@functools.cache
def _gpt2() -> Tokenizer:
    try:
        content = _hub_file(_GPT2_REPOSITORY, "tokenizer.json")
    except InputError:
        content = None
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
    # Asking for one file is answered from the cache later on, unlike a listing. Few models have this one.
    has_others = fetch("chat_template.jinja") and fetch(f"{_TEMPLATES}/{TOOL_USE}.jinja")
    return _assemble(name, fetch, _hub_templates(name) if has_others else ())


@functools.cache
def _hub_templates(repository: str) -> list[str]:
    import huggingface_hub

    names = {f"{TOOL_USE}.jinja"}
    name, revision = hub.resolve(repository)
    try:
        listed = huggingface_hub.list_repo_tree(name, _TEMPLATES, revision=revision)
        names.update(os.path.basename(entry.path) for entry in listed)
    except Exception:  # Each version of the client raises its own HTTP library's errors.
        note(f"{repository}: the hub did not list its {_TEMPLATES}, so only {TOOL_USE} is kept of those.")
    return sorted(names)


def _hub_file(repository: str, name: str) -> bytes | None:
    try:
        path = hub.download(repository, name)
    except hub.NotFound:
        return None
    except OSError as reason:
        # A cached tokenizer must work offline, where nothing tells whether its side files exist.
        is_optional = name != "tokenizer.json" or hub.is_cached(repository, "vocab.json")
        if isinstance(reason, hub.Unreachable) and is_optional:
            note(f"{repository}: the hub cannot be reached, so its {name}, if it has one, is not used.")
            return None
        raise InputError(
            f'tokenizer: "{repository}" is not a file or folder, and the hub did not give its {name} ({reason}). '
            f"Try again, or check the name, the connection and, for a gated model, HF_TOKEN. {_FORMS}"
        ) from None
    return None if path is None else files.read_limited(path, limits.TOKENIZER_BYTES)


def _folder(folder: str) -> _Fetch:
    names = files.list_dir(folder)

    def fetch(name: str) -> bytes | None:
        if name.startswith(f"{_TEMPLATES}/"):
            return files.read_limited(files.join(folder, name), limits.TOKENIZER_BYTES)
        # LiBai and gpt-neo put a word in front: gpt2-vocab.json, byte-level-bpe.tokenizer.json.
        prefixed = [found for found in names if found.endswith((f"-{name}", f".{name}")) and found[0] != "."]
        matches = [name] if name in names else prefixed
        if len(matches) > 1:
            raise InputError(f"tokenizer: {folder} holds {' and '.join(matches)}. Name one of them.")
        return files.read_limited(files.join(folder, matches[0]), limits.TOKENIZER_BYTES) if matches else None

    return fetch


def _from_file(path: str) -> Tokenizer:
    folder, name = os.path.split(path)
    beside = _folder(folder or ".")
    if name.endswith(("vocab.json", "merges.txt")):
        return _assemble(path, lambda wanted: None if wanted == "tokenizer.json" else beside(wanted))
    if name == "tokenizer.json":
        return _from_folder(path, folder or ".")
    content = files.read_limited(path, limits.TOKENIZER_BYTES, may_be_pipe=True)
    return _assemble(path, {"tokenizer.json": content}.get)


def _assemble(name: str, fetch: _Fetch, others: Sequence[str] = ()) -> Tokenizer:
    """`others` are the files in its folder of further chat templates."""
    fetch = functools.cache(fetch)
    backend = _backend(name, fetch)
    settings = _json(name, fetch, "tokenizer_config.json")
    with _reading(name, "tokenizer_config.json"):
        _apply(settings, backend)
        eos_token = next(filter(None, _eos_candidates(name, fetch, settings, backend)), None)
    if eos_token is None:
        raise InputError(
            f'tokenizer: {name} has no end-of-text token. Add "{END_OF_TEXT}" to it, or name one as '
            '"eos_token" in a tokenizer_config.json beside its tokenizer.json.'
        )
    shown = settings.get("source_name")
    with _reading(name, "tokenizer"):
        tokenizer = Tokenizer(backend, shown if isinstance(shown, str) else name, eos_token)
        return tokenizer.with_conventions(**_conventions(name, fetch, others, settings, backend))


def _conventions(
    name: str, fetch: _Fetch, others: Sequence[str], settings: dict[str, Any], backend: tokenizers.Tokenizer
) -> dict[str, Any]:
    record = settings.get(RECORD, {"version": VERSION})
    if record["version"] != VERSION:
        raise InputError(
            f"tokenizer: {name} has format version {record['version']!r}, and not {VERSION}. Upgrade gpt-mesh."
        )
    settings = _json(name, fetch, "special_tokens_map.json") | settings
    # transformers reads a token that is an object only with a mark, which special_tokens_map.json lacks.
    for key, value in settings.items():
        if key.endswith(("_token", "_special_tokens")):
            settings[key] = list(map(_content, value)) if isinstance(value, list) else _content(value)
    if templates := _templates(name, fetch, others):  # As in transformers, these overrule the settings'.
        listed = [{"name": key, "template": source} for key, source in templates.items()]
        settings["chat_template"] = templates[DEFAULT] if list(templates) == [DEFAULT] else listed
    generation = _json(name, fetch, "generation_config.json") or record.get("generation_config")
    if generation is None:
        model = _json(name, fetch, "config.json")
        generation = {key: model[key] for key in _GENERATION_KEYS if model.get(key) is not None}
        generation = generation if "model_type" in model else {}
    found = {
        "tokenizer_config": settings,
        "generation_config": dict(generation),
        "legacy_pairs": record.get("legacy_pairs") is True,
    }
    # As in transformers, `add_bos_token` counts only where there is no tokenizer.json to say it.
    if settings.get("add_bos_token") and fetch("tokenizer.json") is None:
        bos_id = backend.token_to_id(settings.get("bos_token") or END_OF_TEXT)
        found["opening"] = () if bos_id is None else (bos_id,)
    return found


def _templates(name: str, fetch: _Fetch, others: Sequence[str]) -> dict[str, str]:
    """The chat templates that have files of their own, by name."""
    paths = {DEFAULT: "chat_template.jinja"} | {
        file.removesuffix(".jinja"): f"{_TEMPLATES}/{file}"
        for file in others
        if file.endswith(".jinja") and not file.startswith(".")
    }
    found = {}
    for key, path in paths.items():
        if (content := fetch(path)) is not None:
            with _reading(name, path):
                found[key] = content.decode("utf-8-sig")
    return found


def _content(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token


def _apply(settings: dict[str, Any], backend: tokenizers.Tokenizer) -> None:
    splitter, prefix_space = backend.pre_tokenizer, settings.get("add_prefix_space")
    if isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel) and isinstance(prefix_space, bool):
        splitter.add_prefix_space = prefix_space
    known = backend.get_added_tokens_decoder()
    added = {int(key): token for key, token in settings.get("added_tokens_decoder", {}).items()}
    backend.add_tokens([tokenizers.AddedToken(**added[id_]) for id_ in sorted(added) if id_ not in known])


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
    """Possible end-of-text tokens, best first. They come lazily, since each file on the hub is a request."""

    yield _content(settings.get("eos_token"))
    yield _content(_json(name, fetch, "special_tokens_map.json").get("eos_token"))
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    yield from (token for token in _USUAL_EOS_TOKENS if token in added)
    yield from (token for token in _USUAL_EOS_TOKENS if backend.token_to_id(token) is not None)
    eos_id = _json(name, fetch, "config.json").get("eos_token_id")
    yield backend.id_to_token(eos_id) if isinstance(eos_id, int) and eos_id >= 0 else None


def _json(name: str, fetch: _Fetch, file: str) -> dict[str, Any]:
    content = fetch(file)
    with _reading(name, file):
        values = {} if content is None else dict(json.loads(content))
        check_depth(values)
        return values


def _reading(name: str, file: str) -> contextlib.AbstractContextManager[None]:
    return as_input_error(f"tokenizer: {name} is not a valid {file}", _FORMS)
