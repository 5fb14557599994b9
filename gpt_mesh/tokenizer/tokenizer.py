"""Text to ids and back."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

from gpt_mesh import files
from gpt_mesh.config import limits
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.conventions import RECORD, Conventions
from gpt_mesh.tokenizer.word_cache import WordCache
from gpt_mesh.tokenizer.words import bounds_for

END_OF_TEXT = "<|endoftext|>"

# Settings that describe the source's files or classes, which the saved files replace.
_NOT_CARRIED = re.compile(
    r"auto_map|backend|added_tokens_decoder|add_eos_token|name_or_path|.*_files?|is_local"
)

BatchEncoder = Callable[[Sequence[str]], list[np.ndarray]]


class Tokenizer:
    """A `tokenizers` pipeline that adds nothing, cuts nothing and reads special tokens as plain text."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        name: str,
        eos_token: str = END_OF_TEXT,
        conventions: Conventions | None = None,
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        if getattr(backend.model, "dropout", None):  # It would give other ids in each run.
            backend.model.dropout = None
        if eos_token not in _special_tokens(backend).values():
            backend.add_special_tokens([eos_token])
        backend.encode_special_tokens = True
        self._backend = backend
        self.name = name
        self.conventions = conventions or Conventions(_wrapping(backend)[0])
        self.eos_id = next(id_ for id_, token in self.special_tokens.items() if token == eos_token)
        self.n_vocab: int = max(backend.get_vocab().values()) + 1
        if self.n_vocab > limits.VOCABULARY:  # Saving it would go through every id below that one.
            raise ValueError(f"its id {self.n_vocab - 1:,} is past the limit of {limits.VOCABULARY:,} ids")
        self.ids_are_bytes = self.n_vocab == 257 and self._rules == _rules(_bytes_backend())

    def __reduce__(self) -> tuple[Any, ...]:
        # The backend alone would forget to read special tokens as text.
        return Tokenizer, (self._backend, self.name, self.special_tokens[self.eos_id], self.conventions)

    def __copy__(self) -> "Tokenizer":
        copied = object.__new__(Tokenizer)
        vars(copied).update(vars(self))
        return copied

    def encode(self, text: str) -> list[int]:
        try:
            content = text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text is not valid Unicode at character {error.start + 1}. Pass it as UTF-8."
            ) from None
        if self.ids_are_bytes:
            return list(content)
        with self._encoding():
            return self._backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, as arrays."""
        if self.ids_are_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        with self._encoding():
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.fromiter(encoding.ids, np.uint32, len(encoding)) for encoding in encodings]

    def corpus_encoder(self, cache_bytes: int) -> BatchEncoder:
        """Gives the ids of `encode_batch`, and is faster on much text, with a cache of words of this size."""
        if not self.ids_are_bytes and (bounds := bounds_for(self.stages, self.added_tokens.values())):
            return WordCache(self.encode_batch, cache_bytes, bounds).encode_batch
        return self.encode_batch

    def decode(self, ids: Iterable[int]) -> str:
        ids = [int(id_) for id_ in ids]
        text = self._backend.decode(ids, skip_special_tokens=False)
        if "\ufffd" not in text or not (values := self._fallback_bytes):
            return text
        # One stray byte would make the decoder give up on the whole run of bytes around it.
        by_value, repaired = list(values), []
        for is_byte, run in itertools.groupby(ids, values.__contains__):
            if is_byte:
                content = bytes(values[id_] for id_ in run).decode(errors="replace").encode()
                repaired += [by_value[byte] for byte in content]
            else:
                repaired += run
        return self._backend.decode(repaired, skip_special_tokens=False)

    def decode_continuation(self, ids: Iterable[int]) -> str:
        """As in the middle of a text, where a first space is no dummy."""
        return self.decode([self.eos_id, *ids])[len(self.decode([self.eos_id])) :]

    def bytes_of(self, id_: int) -> bytes:
        """What one token adds to a text, which may be a part of a character."""
        if id_ in self._fallback_bytes:
            return bytes([self._fallback_bytes[id_]])
        text, token = self.decode_continuation([id_]), self._backend.id_to_token(id_) or ""
        values = list(map(_bytes_backend().token_to_id, token)) if "\ufffd" in text else [None]
        return text.encode() if None in values else bytes(values)  # type: ignore[arg-type]

    def decode_as_transformers(self, ids: Sequence[int]) -> str:
        """Without special tokens, and with no repair of stray bytes."""
        return self._backend.decode(ids, skip_special_tokens=True)

    @property
    def end_ids(self) -> list[int]:
        """The ids that end a sample."""
        return list(dict.fromkeys([*self.conventions.end_ids, self.eos_id]))

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, as a chat template and transformers know them."""
        # The backend gives a token that is normalized in its normalized form.
        rules, special = self.conventions, self.special_tokens
        eos_token = special[self.eos_id]
        named = {key: rules.token(key) for key in rules.tokenizer_config if key.endswith("_token")}
        if rules.opening:
            named["bos_token"] = special.get(rules.opening[0]) or self._backend.id_to_token(rules.opening[0])
        elif not named:
            named["bos_token"] = eos_token
        named["eos_token"] = eos_token
        return {key: token for key, token in named.items() if token}

    @property
    def generation_config(self) -> dict[str, Any]:
        """The content of an export's `generation_config.json`."""
        ids = {f"{key}_id": self._backend.token_to_id(token) for key, token in self.named_tokens.items()}
        known = {
            "bos_token_id": ids.get("bos_token_id"),
            "pad_token_id": ids.get("pad_token_id", self.eos_id),
        }
        # With the mark `_from_model_config`, transformers may make the settings anew from config.json.
        given = {key: value for key, value in self.conventions.generation_config.items() if key[:1] != "_"}
        if self.eos_id not in self.conventions.end_ids:
            given["eos_token_id"] = self.end_ids if self.conventions.end_ids else self.eos_id
        return known | given

    @property
    def special_tokens(self) -> dict[int, str]:
        return _special_tokens(self._backend)

    @property
    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return self._backend.get_added_tokens_decoder()

    @property
    def stages(self) -> dict[str, Any]:
        """The normalizer and the pre-tokenizer, as in `tokenizer.json`."""
        stages = {key: getattr(self._backend, key) for key in ("normalizer", "pre_tokenizer")}
        return {key: None if one is None else json.loads(one.__getstate__()) for key, one in stages.items()}

    def with_eos(self, token: str) -> "Tokenizer":
        """The same vocabulary with another token as its end of text."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        return Tokenizer(backend, self.name, token, self.conventions)

    def with_conventions(self, **changes: Any) -> "Tokenizer":
        changed = copy.copy(self)
        changed.conventions = dataclasses.replace(self.conventions, **changes)
        return changed

    def byte_lengths(self) -> np.ndarray:
        """The UTF-8 bytes that each id stands for; 0 for special ids."""
        byte_level = '"ByteLevel"' in json.dumps([self._rules["pre_tokenizer"], self._rules["decoder"]])
        prefix = self._rules["model"].get("continuing_subword_prefix")
        lengths = np.zeros(self.n_vocab, np.int64)
        for token, id_ in self._backend.get_vocab(with_added_tokens=False).items():
            if byte_level:
                lengths[id_] = len(token)
            elif re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                lengths[id_] = 1
            else:
                # WordPiece marks the tokens that follow no space, SentencePiece the spaces themselves.
                spelled = token.removeprefix(prefix) if prefix else token.replace("▁", " ")
                lengths[id_] = len(spelled.encode()) + bool(prefix and spelled == token)
        for id_, added in self._backend.get_added_tokens_decoder().items():
            lengths[id_] = 0 if added.special else len(added.content.encode())
        return lengths

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, however they were stored."""
        rules = {key: value for key, value in self._rules.items() if key != "decoder"}
        return hashlib.sha256(json.dumps([rules, self.eos_id], sort_keys=True).encode()).hexdigest()[:32]

    def save(self, folder: str) -> None:
        """Writes the files that `load_tokenizer` and transformers' `AutoTokenizer` read."""
        rules = self.conventions
        carried = {
            key: value for key, value in rules.tokenizer_config.items() if not _NOT_CARRIED.fullmatch(key)
        }
        settings = {
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **carried,
            **self.named_tokens,
            # A model's own class would build its pipeline anew, and might then give other ids.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "source_name": self.name,
            RECORD: rules.record(),
        }
        if "add_bos_token" in settings:
            settings["add_bos_token"] = bool(rules.opening)
        if "add_prefix_space" in (pre_tokenizer := self._rules["pre_tokenizer"] or {}):
            settings["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
        files.make_dirs(folder := str(folder))
        for name, text in ("tokenizer_config", json.dumps(settings, indent=2)), ("tokenizer", self.to_json()):
            files.write_bytes(files.join(folder, f"{name}.json"), text.encode())

    def to_json(self) -> str:
        """The content of `tokenizer.json`. Its post-processor adds the opening, and nothing else."""
        stored, opening = self._backend.to_str(), self.conventions.opening
        if _wrapping(self._backend) == (opening, ()):
            return stored
        backend = tokenizers.Tokenizer.from_str(stored)
        first = {"id": "opening", "ids": list(opening), "tokens": list(map(backend.id_to_token, opening))}
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "opening $A" if opening else "$A",
            "opening $A opening:1 $B:1" if opening else "$A $B:1",
            [first] if opening else [],
        )
        return backend.to_str()

    def _encoding(self) -> contextlib.AbstractContextManager[None]:
        return as_input_error(f"tokenizer: {self.name} cannot encode this text", "Use another tokenizer.")

    @functools.cached_property
    def _rules(self) -> dict[str, Any]:
        return _rules(self._backend)

    @functools.cached_property
    def _fallback_bytes(self) -> dict[int, int]:
        """The byte of each id such as <0x0A>, in the bytes' order. Empty unless there are all 256."""
        ids: dict[Any, int] = {self._backend.token_to_id(f"<0x{byte:02X}>"): byte for byte in range(256)}
        return {} if None in ids else ids


@contextlib.contextmanager
def as_input_error(problem: str, fix: str) -> Iterator[None]:
    """Reports what `tokenizers` raises: a plain `Exception`, or a Rust panic, which is a `BaseException`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InputError(f"{problem} ({error!s:.200}). {fix}") from None


def byte_level(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    """GPT-2's pipeline around a model. Every byte has a token, so no text is lost."""
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def bytes_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
    return Tokenizer(_bytes_backend(), "bytes")


def _bytes_backend() -> tokenizers.Tokenizer:
    # In the byte-level alphabet a visible byte is its own character; the rest follow from U+0100, in order.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = byte_level(tokenizers.models.BPE(vocab, []))
    backend.add_special_tokens([END_OF_TEXT])
    return backend


def _wrapping(backend: tokenizers.Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the post-processor puts before a text and after it, as it does under transformers."""
    text = tokenizers.Encoding()
    text.pad(1, pad_id=limits.VOCABULARY)  # No vocabulary has this id, so it stands for any text.
    ids = backend.post_process(text).ids
    at = ids.index(limits.VOCABULARY) if limits.VOCABULARY in ids else 0
    return tuple(ids[:at]), tuple(ids[at + 1 :])


def _special_tokens(backend: tokenizers.Tokenizer) -> dict[int, str]:
    return {id_: added.content for id_, added in backend.get_added_tokens_decoder().items() if added.special}


def _rules(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """What decides a text's ids, without the details in which two saved copies of one tokenizer differ."""
    stored = json.loads(backend.to_str())
    added = {token["content"]: token["id"] for token in stored["added_tokens"]}
    model = {key: value for key, value in stored["model"].items() if value}
    if isinstance(model.get("vocab"), dict):
        model["vocab"] = model["vocab"] | added
    pre_tokenizer = stored["pre_tokenizer"]
    if pre_tokenizer:
        pre_tokenizer.pop("trim_offsets", None)
    return {
        "added": added,
        "normalizer": stored["normalizer"],
        "pre_tokenizer": pre_tokenizer,
        "model": model,
        "decoder": stored["decoder"],
    }
