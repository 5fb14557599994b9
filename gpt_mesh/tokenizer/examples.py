"""Pairs and conversations as the ids that are trained on."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.documents.preferences import Preference
from gpt_mesh.documents.prompt_records import Asked
from gpt_mesh.documents.reading import Tally
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.encoding import Encoder
from gpt_mesh.tokenizer.tokenizer import Tokenizer

_BATCH_RECORDS, _BATCH_CHARACTERS = 256, 1 << 20
_CACHE_BYTES = 32 << 20

_Placed = tuple[Pair | Conversation, str]  # With its file and line.


class EncodedRecord(NamedTuple):
    record: Pair | Conversation  # Its texts decide whether it is held out.
    examples: list[np.ndarray]  # At least one, of int32, with `~id` for each id that does not count.
    is_chat: bool  # Whether it went through the chat template.


def encoding_key(tokenizer: Tokenizer) -> tuple:
    """All of the tokenizer that decides a record's ids."""
    rules = tokenizer.conventions
    conventions = rules.opening, rules.chat_templates, rules.parse_special_tokens
    return tokenizer.fingerprint, tokenizer.named_tokens, *conventions, rules.legacy_pairs, rules.legacy_turns


def encode_examples(
    records: Iterable[tuple[Pair | Conversation, str]], tokenizer: Tokenizer, tally: Tally
) -> Iterator[EncodedRecord]:
    """In order. A record with nothing to learn is left out, and counted in `tally`."""
    encoder = Encoder(tokenizer, tokenizer.corpus_encoder(_CACHE_BYTES))
    for batch in _batches(records):
        forms = [(_form(one, tokenizer), where) for one, where in batch]
        for (record, _), (form, where), examples in zip(batch, forms, _located(forms, encoder), strict=True):
            if isinstance(form, Pair) and (token := encoder.control_token_in("\n".join(form))):
                tally.convert(f"{token} to plain text (for its id, set parse_special_tokens=true)", where)
            if examples:
                yield EncodedRecord(record, examples, isinstance(form, Conversation))
            else:
                tally.skip("conversations with no turn of the assistant to learn", where)


def encode_preferences(
    records: Iterable[tuple[Preference, str]], tokenizer: Tokenizer, tally: Tally
) -> Iterator[EncodedRecord]:
    """Each as two examples: the prompt with the chosen reply, and the prompt's last id with the rejected one."""
    encoder = Encoder(tokenizer, tokenizer.corpus_encoder(_CACHE_BYTES))
    for batch in _batches((side, where) for pair, where in records for side in pair):
        forms = [(_form(one, tokenizer), where) for one, where in batch]
        sides = _located(forms, encoder)
        for (record, where), (form, _), *pair in zip(
            batch[::2], forms[::2], sides[::2], sides[1::2], strict=True
        ):
            prompts = [ids[: np.argmax(ids >= 0)] for examples in pair for ids in examples]
            if list(map(len, pair)) != [1, 1] or not np.array_equal(prompts[0], prompts[1]):
                tally.skip("pairs that the template does not write as two replies to one prompt", where)
            else:
                examples = [pair[0][0], pair[1][0][len(prompts[1]) - 1 :]]
                yield EncodedRecord(Pair(_prompt_of(record), ""), examples, isinstance(form, Conversation))


def encode_prompts(
    records: Iterable[tuple[Asked, str]], tokenizer: Tokenizer, tally: Tally
) -> Iterator[EncodedRecord]:
    """Each as two examples: the prompt's ids, and as ids that do not count, the bytes of JSON with all else."""
    encoder = Encoder(tokenizer, tokenizer.corpus_encoder(_CACHE_BYTES))
    for asked, where in records:
        form = asked.prompt if isinstance(asked.prompt, str) else _form(asked.prompt, tokenizer)
        is_chat = isinstance(form, Conversation)
        try:
            text = form.prompt if isinstance(form, Pair) else form
            ids = encoder.prompt(text) if isinstance(text, str) else encoder.chat_prompt(text)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        rest = json.dumps([is_chat, asked.shown, asked.answer, asked.columns, where]).encode()
        examples = [np.array(ids, np.int32), ~np.frombuffer(rest, np.uint8).astype(np.int32)]
        yield EncodedRecord(asked.whole, examples, is_chat)


def _form(record: Pair | Conversation, tokenizer: Tokenizer) -> Pair | Conversation:
    """A model without a chat template reads a question and its answer as plain text."""
    has_plain_form = isinstance(record, Conversation) and not tokenizer.conventions.chat_templates
    return (record.plain if has_plain_form else None) or record  # type: ignore[union-attr]


def _prompt_of(record: Pair | Conversation) -> str:
    return (
        record.prompt if isinstance(record, Pair) else "\0".join(x["content"] for x in record.messages[:-1])
    )


def _batches(records: Iterable[_Placed]) -> Iterator[list[_Placed]]:
    batch, size = [], 0
    for record, where in records:
        batch.append((record, where))
        if isinstance(record, Pair):
            size += len(record.prompt) + len(record.completion)
        else:  # Each turn may come with all that precedes it.
            size += sum(len(message["content"]) for message in record.messages) * len(record.messages)
        # An even number, so that the two sides of a preference stay together.
        if len(batch) == _BATCH_RECORDS or (size > _BATCH_CHARACTERS and len(batch) % 2 == 0):
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _located(batch: list[_Placed], encoder: Encoder) -> list[list[np.ndarray]]:
    """Each record's examples. An error names the first record that causes it."""
    try:
        return _examples([record for record, _ in batch], encoder)
    except InputError as error:
        if len(batch) == 1:
            raise InputError(f"{batch[0][1]}: {error}") from None
    return [_located([one], encoder)[0] for one in batch]


def _examples(records: list[Pair | Conversation], encoder: Encoder) -> list[list[np.ndarray]]:
    tokenizer = encoder.tokenizer
    pairs = [record for record in records if isinstance(record, Pair)]
    conversations = [record for record in records if isinstance(record, Conversation)]
    if tokenizer.conventions.legacy_pairs:
        if conversations:
            raise InputError(
                "this run's pairs cannot mix with conversations. Start a new run with init_from."
            )
        return [[_legacy_example(pair, tokenizer)] for pair in pairs]
    of_pairs, of_chats = iter(encoder.pair_examples(pairs)), iter(encoder.chat_examples(conversations))
    return [[next(of_pairs)] if isinstance(record, Pair) else next(of_chats) for record in records]


def _legacy_example(pair: Pair, tokenizer: Tokenizer) -> np.ndarray:
    prompt, completion = map(tokenizer.encode, pair)
    return np.array([*(~id_ for id_ in prompt), *completion, tokenizer.eos_id], np.int32)
