"""Pairs and conversations as the ids that are trained on."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.documents.reading import Tally
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.encoding import Encoder
from gpt_mesh.tokenizer.tokenizer import Tokenizer

_BATCH_RECORDS, _BATCH_CHARACTERS = 256, 1 << 20
_CACHE_BYTES = 32 << 20

_Placed = tuple[Pair | Conversation, str]  # With its file and line.


class EncodedRecord(NamedTuple):
    record: Pair | Conversation  # As it was read.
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
    has_template = bool(tokenizer.conventions.chat_templates)
    for batch in _batches(records):
        forms = [
            (one.plain if isinstance(one, Conversation) and one.plain and not has_template else one, where)
            for one, where in batch
        ]
        for (record, _), (form, where), examples in zip(batch, forms, _located(forms, encoder), strict=True):
            if isinstance(form, Pair) and (token := encoder.control_token_in("\n".join(form))):
                tally.convert(f"{token} to plain text (for its id, set parse_special_tokens=true)", where)
            if examples:
                yield EncodedRecord(record, examples, isinstance(form, Conversation))
            else:
                tally.skip("conversations with no turn of the assistant to learn", where)


def _batches(records: Iterable[_Placed]) -> Iterator[list[_Placed]]:
    batch, size = [], 0
    for record, where in records:
        batch.append((record, where))
        if isinstance(record, Pair):
            size += len(record.prompt) + len(record.completion)
        else:  # Each turn may come with all that precedes it.
            size += sum(len(message["content"]) for message in record.messages) * len(record.messages)
        if len(batch) == _BATCH_RECORDS or size > _BATCH_CHARACTERS:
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
