"""A tokenizer as GGUF's keys. llama.cpp has a fixed set of rules, of which one must be this tokenizer's."""

import json
import re
from typing import Any

import gguf

from gpt_mesh.config.declare import show
from gpt_mesh.console import note
from gpt_mesh.documents.conversations import Conversation
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.encoding import Encoder

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN35 = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
# llama.cpp's names, by how a text is split and by whether a word that is a token skips the merges.
RULES = {
    (("GPT-2's",), False): "gpt-2",
    (("digits", "GPT-2's"), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_LLAMA3.replace("{1,3}", ""),), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
}
_SPACE_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_DUMMY_SPACE = {"type": "Prepend", "prepend": "▁"}
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


def keys_of(tokenizer: Tokenizer, n_tokens: int) -> dict[str, Any]:
    """Without `tokenizer.ggml.` in front."""
    stored, has_template = json.loads(tokenizer.to_json()), bool(tokenizer.conventions.chat_template)
    model = stored["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _refusal(tokenizer, f"it is {model['type']}, and not BPE on bytes or with byte fallback")
    added = {token["id"]: token for token in stored["added_tokens"]}
    if odd := [x["content"] for x in added.values() if x["single_word"] or x["lstrip"] or x["rstrip"]]:
        raise _refusal(tokenizer, f"its token {odd[0]} depends on the spaces or words around it")
    texts = {id_: text for text, id_ in model["vocab"].items()} | {
        id_: x["content"] for id_, x in added.items()
    }
    tokens = [texts.get(id_, f"[unused {id_}]") for id_ in range(n_tokens)]
    merges = [tuple(one.split(" ")) if isinstance(one, str) else tuple(one) for one in model["merges"]]

    def kind_of(id_: int) -> gguf.TokenType:
        if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", tokens[id_]):
            return gguf.TokenType.BYTE
        if id_ in added:
            return gguf.TokenType.CONTROL if added[id_]["special"] else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL if id_ in texts else gguf.TokenType.UNUSED

    keys = {"tokens": tokens, "token_type": [int(kind_of(id_)) for id_ in range(n_tokens)]}
    if not model.get("byte_fallback"):
        # llama.cpp wants at least one merge. No text has these halves.
        listed = [" ".join(pair) for pair in merges] or ["<none> <none>"]
        rule: dict[str, Any] = {"model": "gpt2", "pre": _splitting(tokenizer, stored), "merges": listed}
    else:
        # SentencePiece merges the neighbours whose joined token scores highest.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        rule = {"model": "llama", "scores": [-float(ranks.get(token, len(merges))) for token in tokens]}
        rule["add_space_prefix"] = _has_dummy_space(tokenizer, stored, has_template)
    return (
        keys | rule | _special_ids(tokenizer, {token: id_ for id_, token in enumerate(tokens)}, has_template)
    )


def end_ids(tokenizer: Tokenizer) -> list[int]:
    turn_ends = Encoder(tokenizer).turn_end_ids if tokenizer.conventions.chat_template else []
    return list(dict.fromkeys([tokenizer.eos_id, *turn_ends, *tokenizer.end_ids]))


def _special_ids(tokenizer: Tokenizer, ids: dict[str, int], has_template: bool) -> dict[str, Any]:
    opening, named = list(tokenizer.conventions.opening), tokenizer.named_tokens
    ends = [id_ for id_ in end_ids(tokenizer) if id_ < len(ids)]
    if len(opening) > 1 or len(ends) > len(_END_KEYS):
        raise _refusal(
            tokenizer, f"it has over 1 token that opens a text, or over {len(_END_KEYS)} that end one"
        )
    keys: dict[str, Any] = {"add_bos_token": bool(opening), "add_eos_token": False}
    if opening and has_template:
        # llama.cpp opens chats and plain texts alike.
        chat = Encoder(tokenizer).chat_prompt(Conversation([{"role": "user", "content": "a"}]))
        if chat[:1] != opening:
            keys["add_bos_token"] = False
            note(f"In llama.cpp, start a prompt that is no chat with {named['bos_token']}.")
    for role, key in {"bos_token": "bos", "unk_token": "unknown", "pad_token": "padding"}.items():
        # Without an id of its own, llama.cpp would take a fixed one.
        keys[f"{key}_token_id"] = ids.get(named.get(role, ""), tokenizer.eos_id if key == "bos" else None)
    return {key: x for key, x in keys.items() if x is not None} | dict(zip(_END_KEYS, ends, strict=False))


def _splitting(tokenizer: Tokenizer, stored: dict[str, Any]) -> str:
    # llama.cpp does not compose accents, but nearly all text has them composed.
    if odd := [step for step in _steps(stored["normalizer"]) if step["type"] != "NFC"]:
        raise _refusal(tokenizer, f"it has the normalizer {odd[0]['type']}")
    *steps, last = _steps(stored["pre_tokenizer"]) or [{}]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        raise _refusal(tokenizer, "its pre_tokenizer must end with ByteLevel, without add_prefix_space")
    splits = [*map(_split_of, steps), *["GPT-2's"] * last.get("use_regex", True)]
    skips_merges = bool(stored["model"].get("ignore_merges"))
    if (name := RULES.get((tuple(splits), skips_merges))) is None:
        raise _refusal(
            tokenizer, f"it has no rule that splits by {show(splits)}{' with ignore_merges' * skips_merges}"
        )
    return name


def _split_of(step: dict[str, Any]) -> str:
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    # Of a pattern that matches all text, both keep each match as a piece.
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    return (
        step["pattern"].get("Regex", "Split") if step["type"] == "Split" and keeps_matches else step["type"]
    )


def _has_dummy_space(tokenizer: Tokenizer, stored: dict[str, Any], has_template: bool) -> bool:
    """In llama.cpp it opens each stretch between control tokens, or none."""
    normalizers, splitters = _steps(stored["normalizer"]), _steps(stored["pre_tokenizer"])
    # Gemma splits at spaces once there are none.
    splitters = [one for one in splitters if not (normalizers and one.get("pattern") == {"String": " "})]
    if not splitters and normalizers in ([_SPACE_MARK], [_DUMMY_SPACE, _SPACE_MARK]):
        return _DUMMY_SPACE in normalizers
    if normalizers or [(one["type"], one.get("split")) for one in splitters] != [("Metaspace", False)]:
        raise _refusal(tokenizer, "its normalizer and pre_tokenizer do more than mark spaces")
    if splitters[0]["prepend_scheme"] == "first" and has_template:
        note("In llama.cpp, start a prompt that is no chat with a space.")
        return False
    return splitters[0]["prepend_scheme"] != "never"


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        return [
            step for one in stage.get("normalizers", stage.get("pretokenizers", [])) for step in _steps(one)
        ]
    return [stage] if stage else []


def _refusal(tokenizer: Tokenizer, reason: str) -> InputError:
    return InputError(
        f"format: llama.cpp would give other ids than the tokenizer {tokenizer.name}: {reason}. "
        "`gpt-mesh serve` runs any model."
    )
