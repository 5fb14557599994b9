import json
import os
from pathlib import Path

import numpy as np
import pytest
from data.token_formats import (
    EOS,
    chunked,
    take,
    write_bare,
    write_jsonl,
    write_llmc,
    write_megatron,
    write_records,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt_mesh import files
from gpt_mesh.data import describe_data, iter_ids, open_corpus, order
from gpt_mesh.data.formats import detection, tfrecord
from gpt_mesh.data.prepare.options import TokenizeOptions
from gpt_mesh.data.prepare.tokenizing import tokenize
from gpt_mesh.errors import InputError
from gpt_mesh.host import runtime
from gpt_mesh.tokenizer import load_tokenizer

GPT2_EOS = 50256
_random = np.random.default_rng(0)
DOCUMENTS = [_random.integers(0, GPT2_EOS, _random.integers(1, 600)) for _ in range(100)]
ENDED = [np.append(document, GPT2_EOS) for document in DOCUMENTS]
STREAM = np.concatenate(ENDED)


def gpt_neo_files(folder):
    for index, records in enumerate(chunked(chunked(STREAM, 129), 20)):
        write_records(folder / f"name_{index}_999.tfrecords", "text", records)
    (folder / "name_99_0.tfrecords").touch()
    return f"{folder}/name_*.tfrecords"


WRITERS = {
    "gpt-neo": gpt_neo_files,
    "gpt-neo documents": lambda folder: write_records(folder / "a.tfrecords", "text", DOCUMENTS),
    "gpt-jax": lambda folder: write_records(
        folder / "a.tfrecords", "ids", DOCUMENTS[:50] + ENDED[50:], z=1.0
    ),
    "MasterSkepticista": lambda folder: write_records(folder / "a.tfrecord", "tokens", chunked(STREAM, 1025)),
    "llm.c": lambda folder: write_llmc(folder / "a.bin", STREAM),
    "llm.c uint32": lambda folder: write_llmc(folder / "a.bin", STREAM, wide=True),
    "nanoGPT": lambda folder: write_bare(folder / "a.bin", STREAM),
    "Megatron-LM": lambda folder: write_megatron(folder / "a.b", ENDED),
    "Megatron-LM int32, unmarked": lambda folder: write_megatron(folder / "a", DOCUMENTS, code=4),
}


def all_ids(path):
    return np.concatenate(list(iter_ids(str(path)))).tolist()


@pytest.mark.parametrize("writer", WRITERS)
def test_one_stream_gives_the_same_batches_in_every_format(tmp_path, monkeypatch, writer):
    monkeypatch.setattr(detection, "_BLOCK_BYTES", 3000)
    monkeypatch.setattr(order, "BLOCK_TOKENS", 200)
    path = WRITERS[writer](tmp_path)
    count = (len(STREAM) - 1) // 48
    expected = np.stack([STREAM[index * 48 : index * 48 + 49] for index in range(count)])
    np.testing.assert_array_equal(take(open_corpus(path, n_ctx=48, shuffle=False), 0, count, 1), expected)
    reference = open_corpus(write_bare(tmp_path / "reference.bin", STREAM), n_ctx=48, seed=3)
    np.testing.assert_array_equal(
        take(open_corpus(path, n_ctx=48, seed=3), 7, 16, 60), take(reference, 7, 16, 60)
    )
    assert describe_data(path).items() >= {"documents": 100, "tokens": len(STREAM)}.items()


@given(ids=st.lists(st.integers(0, 2**31 - 1) | st.integers(0, 200), min_size=1), size=st.integers(1, 40))
@settings(deadline=None, database=None)
def test_our_records_are_the_bytes_that_tensorflow_writes(tmp_path_factory, ids, size):
    path = write_records(tmp_path_factory.getbasetemp() / "same.tfrecords", "text", chunked(ids, size))
    content = Path(path).read_bytes()
    assert tfrecord.encode(np.array(ids), size) == content
    assert tfrecord.decode(content).tolist() == ids


def test_a_list_of_ids_that_is_not_packed_reads_as_in_tensorflow():
    tf, example = runtime.tensorflow(), b"\x0a\x11\x0a\x0f\x0a\x04text\x12\x07\x1a\x05\x08\x07\x08\xac\x02"
    assert list(tf.train.Example.FromString(example).features.feature["text"].int64_list.value) == [7, 300]
    with tf.io.TFRecordWriter("a.tfrecords") as writer:
        writer.write(example)
    assert all_ids("a.tfrecords") == [7, 300]


@pytest.mark.parametrize("writer", ["gpt-jax", "llm.c", "nanoGPT"])
@pytest.mark.parametrize("name", ["tokens", "other.bin"])
def test_a_format_is_told_by_content_not_by_name(tmp_path, writer, name):
    os.rename(WRITERS[writer](tmp_path), tmp_path / name)
    assert all_ids(tmp_path / name) == STREAM.tolist()


def test_end_of_text_is_added_only_to_whole_documents_that_have_none(tmp_path):
    eos = GPT2_EOS
    jax = write_records(tmp_path / "jax.tfrecords", "ids", [[eos, 1], [2, eos], [3]])
    assert all_ids(jax) == [eos, 1, 2, eos, 3, eos]
    sentences = write_megatron(tmp_path / "sentences", [[1, 2], [3], [4]], marks=[0, 2, 3])
    assert all_ids(sentences) == [1, 2, 3, eos, 4, eos]
    uneven = write_records(tmp_path / "uneven.tfrecords", "text", [[1], [2, eos, 3], [4, 5]])
    assert all_ids(uneven) == [1, 2, eos, 3, 4, 5]


@pytest.mark.parametrize("writer", ["gpt-jax", "llm.c", "nanoGPT", "Megatron-LM"])
def test_a_cut_off_file_is_named(tmp_path, writer):
    path = WRITERS[writer](tmp_path)
    (file,) = (found for found in tmp_path.iterdir() if found.suffix != ".idx")
    os.truncate(file, file.stat().st_size - 101)
    with pytest.raises(InputError, match=f"{file}: not a usable"):
        open_corpus(path, n_ctx=8)


def flip(path, offset):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= 1
    Path(path).write_bytes(content)


@pytest.mark.parametrize("offset", [2, 9, 5000, -2])
def test_one_wrong_bit_in_a_tfrecord_is_named(tmp_path, offset):
    path = WRITERS["MasterSkepticista"](tmp_path)
    flip(path, offset)
    with pytest.raises(InputError, match=path):
        open_corpus(path, n_ctx=8)


@pytest.mark.parametrize("format", ["tfrecord", "bin"])
@pytest.mark.parametrize(
    "harm", [lambda path: flip(path, 2000), lambda path: os.truncate(path, 1500), os.remove]
)
def test_a_damaged_shard_of_ours_is_named_in_training(tmp_path, format, harm):
    source = write_jsonl(tmp_path / "a.jsonl", ["some text " * 1000])
    manifest = tokenize([source], str(tmp_path / "out"), load_tokenizer("bytes"), TokenizeOptions(format))
    shard = str(tmp_path / "out" / manifest.shards["train"][0].file)
    harm(shard)
    with pytest.raises(InputError, match=shard):
        take(open_corpus(str(tmp_path / "out"), n_ctx=8), 0, 4, 1)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:300], "is damaged"),
        (lambda text: "", "is missing or damaged"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "has format version 2"),
    ],
)
def test_a_damaged_or_newer_dataset_json_is_refused(tmp_path, edit, message):
    source = write_jsonl(tmp_path / "a.jsonl", ["some text " * 1000])
    path = Path(tokenize([source], str(tmp_path / "out"), load_tokenizer("bytes"), TokenizeOptions()).path)
    path.write_text(edit(path.read_text()))
    with pytest.raises(InputError, match=f"{path}: {message}"):
        open_corpus(str(tmp_path / "out"), n_ctx=8)


def test_what_cannot_be_read_as_ids_says_what_it_is(tmp_path):
    write_megatron(tmp_path / "floats", ENDED, code=7)
    write_bare(tmp_path / "old.bin", STREAM)
    (tmp_path / "old.idx").write_bytes(b"TNTIDX\0\0" + bytes(64))
    write_records(tmp_path / "other.tfrecords", "pixels", [[1]])
    write_records(tmp_path / "negative.tfrecords", "text", [[1, -1]])
    np.save(tmp_path / "array.npy", STREAM)
    STREAM.astype("<u4").tofile(tmp_path / "wide.bin")
    for name, message in {
        "floats": "a float",
        "old": "TNTIDX",
        "other.tfrecords": '"pixels"',
        "negative.tfrecords": "negative",
        "array.npy": "no known token format",
        "wide.bin": "wider than uint16",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            open_corpus(str(tmp_path / name), n_ctx=8)


@pytest.mark.parametrize("is_huge", [False, True])
def test_an_id_past_the_vocabulary_names_the_file_and_the_id(tmp_path, monkeypatch, is_huge):
    monkeypatch.setattr(detection, "_LARGEST_HASHED", 0 if is_huge else 1 << 30)
    ids = np.ones(1_000_000, int)
    ids[30_000] = 777
    write_bare(tmp_path / "a.bin", [1] * 100)
    write_bare(tmp_path / "b.bin", ids)
    with pytest.raises(InputError, match=r"b\.bin: holds the token id 777, but n_vocab is 300"):
        take(open_corpus(f"{tmp_path}/*.bin", n_ctx=8), 0, 4, 2, n_vocab=300)


@pytest.mark.parametrize("writer", ["gpt-neo", "gpt-jax", "llm.c", "Megatron-LM int32, unmarked"])
def test_a_second_start_reads_only_headers_and_nothing_is_written_beside_the_data(
    tmp_path, monkeypatch, writer
):
    path = WRITERS[writer](tmp_path)
    names = sorted(tmp_path.iterdir())
    first = open_corpus(path, n_ctx=8)
    for scan in ("detection._index_records", "token_file.TokenFile.chunks", "megatron.Index.document_ends"):
        monkeypatch.setattr(f"gpt_mesh.data.formats.{scan}", None)
    assert open_corpus(path, n_ctx=8).fingerprint == first.fingerprint
    assert sorted(tmp_path.iterdir()) == names


def test_token_files_in_a_bucket_give_the_same_batches_and_fingerprint(tmp_path):
    local = open_corpus(gpt_neo_files(tmp_path), n_ctx=32)
    for path in tmp_path.iterdir():
        files.write_bytes(f"ram://shards/{path.name}", path.read_bytes())
    remote = open_corpus("ram://shards/*.tfrecords", n_ctx=32)
    assert remote.fingerprint == local.fingerprint
    np.testing.assert_array_equal(take(remote, 0, 8, 3), take(local, 0, 8, 3))


def test_a_peers_folder_holds_out_its_validation_file(tmp_path):
    write_bare(tmp_path / "train.bin", [1] * 90)
    write_bare(tmp_path / "val.bin", [2] * 9 + [EOS])
    (tmp_path / "input.txt").write_text("the text that they came from")
    corpus = open_corpus(str(tmp_path), n_ctx=9)
    assert (corpus.train_tokens, corpus.named_tokenizer) == (90, None)
    assert [batch["ids"].tolist() for batch in corpus.held_out(1, n_vocab=257)] == [[[2] * 9 + [EOS]]]
