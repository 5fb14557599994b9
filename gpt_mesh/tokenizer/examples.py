"""Pairs and conversations as the ids that are trained on."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.documents.reading import Tally
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.encoding import Encoder
from gpt_mesh.tokenizer.tokenizer import Tokenizer


class EncodedRecord(NamedTuple):
    record: Pair | Conversation  # As it was read.
    examples: list[np.ndarray]  # At least one, of int32, with `~id` for each id that does not count.
    is_chat: bool  # Whether it went through the chat template.


def encoding_key(tokenizer: Tokenizer) -> tuple:
    """All of the tokenizer that decides a record's ids."""
    rules = tokenizer.conventions
    conventions = rules.opening, rules.chat_template, rules.parse_special_tokens, rules.legacy_pairs
    return tokenizer.fingerprint, tokenizer.named_tokens, *conventions


def encode_examples(
    records: Iterable[tuple[Pair | Conversation, str]], tokenizer: Tokenizer, tally: Tally
) -> Iterator[EncodedRecord]:
    """In order. A record with nothing to learn is left out, and counted in `tally`."""
    encoder = Encoder(tokenizer)
    for given, where in records:
        record = given
        if isinstance(given, Conversation) and given.plain and tokenizer.conventions.chat_template is None:
            record = given.plain
        if isinstance(record, Pair) and (token := encoder.control_token_in("\n".join(record))):
            tally.convert(f"{token} to plain text (for its id, set parse_special_tokens=true)", where)
        try:
            examples = _ids(record, encoder)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if examples:
            arrays = [np.array(ids, np.int32) for ids in examples]
            yield EncodedRecord(given, arrays, isinstance(record, Conversation))
        else:
            tally.skip("conversations with no turn of the assistant to learn", where)


def _ids(record: Pair | Conversation, encoder: Encoder) -> list[list[int]]:
    tokenizer = encoder.tokenizer
    if isinstance(record, Conversation):
        if tokenizer.conventions.legacy_pairs:
            raise InputError(
                "this run's pairs cannot mix with conversations. Start a new run with init_from."
            )
        return encoder.chat_examples(record)
    if tokenizer.conventions.legacy_pairs:
        prompt, completion = map(tokenizer.encode, record)
        return [[*(~id_ for id_ in prompt), *completion, tokenizer.eos_id]]
    return [encoder.pair_example(*record)]
