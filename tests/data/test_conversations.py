"""Files of conversations, as the sequences that a run reads."""

import csv
import functools
import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import command
from vocabularies import turns, write_records

from gpt_mesh.data import open_corpus
from gpt_mesh.errors import InputError
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.tokenizer import load_tokenizer, templates

EOS = 256
RECORDS = {
    "openai": {
        "messages": [{"role": "system", "content": "S"}, *turns("a", "b", "c\n\né", "e")],
        "id": [1] * 5,
    },
    "sharegpt": {
        "system": "S",
        "conversations": [
            {"from": speaker, "value": text}
            for speaker, text in zip(["human", "gpt"] * 2, ["a", "b", "c\n\né", "e"], strict=True)
        ],
    },
    "alpaca": {"system": "S", "history": [["a", "b"]], "Instruction": "c", "input": "é", "output": "e"},
}
chat_corpus = functools.partial(
    open_corpus, tokenizer="bytes", shuffle=False, adapt=lambda one: templates.with_template(one, "chatml")
)


def shown(ids, weights):
    """Counted bytes in capitals, and a counted end-of-text as !."""
    texts = ["." if id_ == EOS else chr(id_) for id_ in ids]
    marked = (
        text.upper().replace(".", "!") if w else text for text, w in zip(texts, [0, *weights], strict=True)
    )
    return "".join(marked).rstrip("\0").encode("latin-1").decode().replace("<|im_start|>", "^")


@pytest.mark.parametrize("style", RECORDS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_every_style_reads_alike_in_every_format(style, name):
    record = RECORDS[style]
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), name)
    elif name == "a.csv":
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([record, cells])
        Path(name).write_text(text.getvalue(), "utf-8")
    else:
        Path(name).write_text(json.dumps([record], indent=1) if name == "a.json" else json.dumps(record))
    (batch,) = chat_corpus(None, name, n_ctx=128).held_out(1, n_vocab=257)
    assert (
        shown(batch["ids"][0], batch["weights"][0])
        == "^system\nS.\n^user\na.\n^assistant\nB!\n^user\nc\n\né.\n^assistant\nE!"
    )


def test_packed_conversations_see_all_of_their_own_turns_and_nothing_else():
    path = write_records("a.jsonl", [{"messages": turns("a", "b")}] * 3)
    batch = next(chat_corpus(path, n_ctx=100).batches(0, 2, n_vocab=257))
    one, size = "^user\na.\n^assistant\nB!", 44
    assert list(map(shown, batch["ids"], batch["weights"])) == [one * 2, one]
    starts = Boundaries(EOS).columns(batch["ids"][:, :-1], batch["firsts"])["starts"]
    assert starts[0, : 2 * size].tolist() == [0] * size + [size] * size
    alone = next(chat_corpus(path, n_ctx=100, packed=False).batches(0, 3, n_vocab=257))
    assert list(map(shown, alone["ids"], alone["weights"])) == [one] * 3


@pytest.mark.parametrize("n_ctx", [1, 2, 7, 50])
def test_each_token_of_a_long_conversations_answers_counts_once(n_ctx):
    path = write_records("a.jsonl", [{"messages": turns("q" * 70, "0123456789" * 3, "r" * 70, "abc")}])
    (batch,) = chat_corpus(None, path, n_ctx=n_ctx).held_out(64, n_vocab=257)
    assert batch["ids"][:, 1:][batch["weights"] > 0].tolist() == [*b"0123456789" * 3, EOS, *b"abc", EOS]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "robot", "content": "a"}]}, 'line 2, message 1: the role is "robot"'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 'message 1: .*type "image"'),
        ({"messages": "hello"}, 'line 2: "messages" holds text that is not JSON'),
        ({"messages": turns(*"a" * 3000)}, "line 2: has 3,000 messages"),
        ({"instruction": "a", "output": [4]}, r"line 2: the completion is \[4\]"),
        ({"messages": turns("a", "b"), "tools": [{"name": "f"}]}, "line 2: .*no form for tools"),
        ({"other": 1}, 'line 2: has no "messages"'),
    ],
)
def test_a_broken_record_is_named(record, message):
    with pytest.raises(InputError, match=message):
        chat_corpus(write_records("a.jsonl", [{"messages": turns("a", "b")}, record]), n_ctx=64)


def test_what_is_left_out_is_counted_also_when_it_comes_from_the_cache(capsys):
    unweighted = [*turns("a"), {"role": "assistant", "content": "b", "weight": 0}]
    records = [{"messages": messages} for messages in (turns("a", "b"), turns("a"), unweighted)]
    path = write_records("a.jsonl", records)
    for _ in range(2):
        chat_corpus(path, n_ctx=64)
        assert "assistant to learn: 2 (first: a.jsonl, line 2)" in capsys.readouterr().err
    with pytest.raises(InputError, match="chat_template=chatml"):
        open_corpus(path, tokenizer="bytes", n_ctx=64)


def test_inspect_marks_what_counts_with_the_tokens_that_train_tokenizer_reserved(capsys):
    Path("a.txt").write_text("some words " * 9)
    reserve = ["--special-token", "<|im_start|>", "--special-token", "<|im_end|>"]
    training = ["train-tokenizer", "a.txt", "--output-dir", "own", "--vocab-size", 270]
    assert "--special-token: 'some'" in command(capsys, *training, "--special-token", "some")[2]
    assert command(capsys, *training, *reserve)[0] == 0
    assert list(load_tokenizer("own").special_tokens.items())[2:] == [(2, "<|im_start|>"), (3, "<|im_end|>")]
    inspect = ["inspect", write_records("a.jsonl", [{"messages": turns("a", "b")}]), "tokenizer=own"]
    out = command(capsys, *inspect, "chat_template=chatml")[1]
    assert "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n[[b<|im_end|>]]\n" in out
    result = json.loads(command(capsys, *inspect, "chat_template=chatml", "--json", "--ids")[1])
    assert result["counted_tokens"] == 2 and np.isin(result["ids"], [2, 3]).sum() == 4
    assert "[[b<|endoftext|>]]" in command(capsys, *inspect[:2])[1]
