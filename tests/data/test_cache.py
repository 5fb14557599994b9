"""What is tokenized once and kept: when it is used again, and when it is not."""

import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from data.token_formats import take, write_bare, write_jsonl
from support import command

from gpt_mesh.data import example_lengths, open_corpus
from gpt_mesh.data.sources import examples
from gpt_mesh.data.sources.dataset import LazyTokenizer
from gpt_mesh.host.compile_cache import cache_root
from gpt_mesh.tokenizer.examples import EncodedRecord

BYTES = LazyTokenizer.named("bytes")
PAIRS = [{"prompt": "q" * n, "completion": f"old {n}"} for n in range(1, 31)]


def corpus_of(name, n_ctx=64):
    return open_corpus(name, tokenizer="bytes", n_ctx=n_ctx)


def edit_in_secret(path):
    before = os.stat(path)
    Path(path).write_bytes(Path(path).read_bytes().replace(b"old", b"new"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def encodings(monkeypatch):
    calls, encode = [], examples._encode
    monkeypatch.setattr(examples, "_encode", lambda *given: calls.append(1) or encode(*given))
    return calls


@pytest.mark.parametrize("name", ["a.txt", "pairs.jsonl", "a.bin"])
def test_a_file_that_keeps_its_size_and_time_gives_its_new_content(name):
    Path("a.txt").write_text("The old text. " * 50)
    write_jsonl("pairs.jsonl", PAIRS)
    write_bare("a.bin", np.frombuffer(b"\0old" * 99, "<u2"))
    before = corpus_of(name).fingerprint
    edit_in_secret(name)
    assert before != corpus_of(name).fingerprint == corpus_of(shutil.copy(name, f"copy-{name}")).fingerprint


def test_tokenize_does_not_take_such_a_file_for_the_one_that_it_has_written(capsys):
    Path("a.txt").write_text("The old text.")
    tokenize = ["tokenize", "a.txt", "--output-dir", "out", "--tokenizer", "bytes"]
    assert command(capsys, *tokenize)[0] == command(capsys, *tokenize)[0] == 0
    edit_in_secret("a.txt")
    status, _, err = command(capsys, *tokenize)
    assert status == 2 and "--overwrite" in err


@pytest.mark.parametrize("can_write", [True, False])
def test_lengths_and_then_the_corpus_encode_once_and_report_once(encodings, capsys, can_write):
    if not can_write:
        Path(cache_root()).write_text("a file, where a folder should be")
    write_jsonl("a.jsonl", [*PAIRS, {"prompt": "<|endoftext|>", "completion": "a"}])
    lengths = example_lengths("a.jsonl", BYTES)
    assert lengths.tolist() == [*(len(pair["prompt"] + pair["completion"]) for pair in PAIRS), 14]
    assert b"old" in bytes(take(corpus_of("a.jsonl", int(lengths.max())), 0, 2, 1).astype(np.uint8))
    err = capsys.readouterr().err
    assert (len(encodings), err.count("to plain text"), "are longer" in err) == (1, 1, False)


def test_plain_text_has_no_lengths_and_is_not_tokenized_for_them(encodings):
    Path("a.txt").write_text("Some text.")
    assert example_lengths([write_jsonl("a.jsonl", PAIRS), "a.txt"], BYTES) is None
    assert not encodings and not os.path.exists(cache_root())


@pytest.mark.parametrize("place", [0, 2000, -100, -16, -9, -1, None])
def test_a_damaged_cache_of_examples_is_written_again(encodings, place):
    expected = take(corpus_of(write_jsonl("a.jsonl", PAIRS)), 0, 20, 1)
    (path,) = (path for path in Path(cache_root(), "examples").iterdir() if not path.suffix)
    content = bytearray(path.read_bytes())
    content[place or 0] ^= 1
    path.write_bytes(content[:5] if place is None else content)
    for _ in range(2):
        np.testing.assert_array_equal(take(corpus_of("a.jsonl"), 0, 20, 1), expected)
    assert len(encodings) == 2


def test_of_several_that_start_together_one_encodes_and_the_cache_may_then_go(encodings):
    write_jsonl("a.jsonl", PAIRS * 50)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(corpus_of, ["a.jsonl"] * 3)
    expected = take(first, 0, 8, 1)
    shutil.rmtree(cache_root())
    assert len(encodings) == 1 and all(np.array_equal(take(one, 0, 8, 1), expected) for one in others)


def test_memory_does_not_grow_with_the_ids_of_the_examples(monkeypatch):
    monkeypatch.setattr("gpt_mesh.data.formats.token_file.CHUNK_TOKENS", 1 << 16)

    def encode(records, *_):
        return (EncodedRecord(record, [np.arange(-1, 2000, dtype=np.int32)], False) for record, _ in records)

    monkeypatch.setitem(examples._KINDS, "examples", (examples.read_examples, encode))

    def peak(count):
        write_jsonl("a.jsonl", [{"prompt": f"{number}", "completion": "a"} for number in range(count)])
        tracemalloc.start()
        corpus = corpus_of("a.jsonl", 2048)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, corpus.train_tokens

    (small, few), (large, many) = peak(2500), peak(5000)
    assert large - small < many - few  # Under one byte for each further id, which takes four.
