import errno
import glob
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from data.token_formats import EOS, byte_documents, contents, read_records, read_split, split_at, write_jsonl
from documents.corpus_files import COMPRESSORS
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt_mesh import files
from gpt_mesh.config import limits
from gpt_mesh.data import describe_data, iter_ids
from gpt_mesh.data.prepare import text_batches, workers
from gpt_mesh.data.prepare.options import TokenizeOptions
from gpt_mesh.data.prepare.tokenizing import tokenize
from gpt_mesh.documents.cleaning import Cleaning
from gpt_mesh.documents.reading import ReadOptions
from gpt_mesh.errors import InputError, RunError
from gpt_mesh.host import runtime
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer, pieces
from gpt_mesh.tokenizer.tokenizer import byte_level

BYTES = load_tokenizer("bytes")


def run(source, folder, tokenizer=BYTES, processes=2, overwrite=False, **options):
    options = TokenizeOptions(**options)
    return tokenize(
        [str(source)], str(folder), tokenizer, options, processes=processes, overwrite=overwrite
    ).values


def prose(count, words=100, seed=0):
    generator = random.Random(seed)
    vocabulary = ["the", "café", "of", "river,", "stone.", "\n", "light"]
    return [f"{number} " + " ".join(generator.choices(vocabulary, k=words)) for number in range(count)]


@pytest.fixture(scope="module")
def small_bpe():
    backend = byte_level(tokenizers.models.BPE())
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(prose(5), trainer)
    return Tokenizer(backend, "small")


CORPORA = st.lists(st.text(min_size=1, max_size=300) | st.sampled_from(prose(3)), min_size=1, max_size=12)
SETTINGS = st.fixed_dictionaries(
    {
        "chunk_size": st.integers(1, 300),
        "shard_size": st.integers(300, 3000),
        "format": st.sampled_from(["tfrecord", "bin"]),
    }
)


def run_in_small_parts(documents, folder, tokenizer, processes, options):
    """With limits so small that these documents are cut and spread over the workers, as long ones are."""
    source = write_jsonl(folder / "corpus.jsonl", documents)
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (("_SEGMENT", 150), ("_PIECE", 40), ("_BATCH", 100)):
            patch.setattr(text_batches, name, size)
        patch.setattr(pieces, "_SEARCH", 16)
        patch.setattr(workers, "_TASKS_BEFORE_WORKERS", 1)
        run(source, folder, tokenizer, processes, **options)
    return folder


@given(documents=CORPORA, options=SETTINGS)
@settings(deadline=None, max_examples=60, database=None)
def test_shards_decode_to_the_documents(tmp_path_factory, small_bpe, documents, options):
    folder = run_in_small_parts(documents, tmp_path_factory.mktemp("any"), small_bpe, 1, options)
    reader = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert reader.decode_batch(split_at(read_split(folder), small_bpe.eos_id)) == documents


@given(documents=CORPORA, options=SETTINGS, processes=st.integers(2, 4))
@settings(deadline=None, max_examples=5, database=None)  # Few, since each starts processes.
def test_shards_do_not_depend_on_the_workers(tmp_path_factory, small_bpe, documents, options, processes):
    documents = [*prose(1), *documents, "<|endoftext|>"]
    one, many = (
        run_in_small_parts(documents, tmp_path_factory.mktemp("any"), small_bpe, count, options)
        for count in (1, processes)
    )
    assert contents(one) == contents(many)


def test_a_worker_that_dies_is_one_clear_message(monkeypatch):
    monkeypatch.setattr(workers, "_TASKS_BEFORE_WORKERS", 0)
    with pytest.raises(RunError, match="fewer --processes"):
        list(workers.ordered_map(os._exit, iter([1]), processes=2))


def test_workers_end_when_their_parent_is_killed():
    script = """
import os, signal
from gpt_mesh.data.prepare import workers
for pid in workers.ordered_map(lambda _: os.getpid(), iter(range(1000)), 2):
    if pid != os.getpid():
        os.kill(os.getpid(), signal.SIGKILL)
"""
    # The pipes close only when every process that inherited them has ended.
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, timeout=60
    )
    assert run.returncode == -signal.SIGKILL


def test_short_documents_are_all_written_and_gpt_neo_sees_only_full_records(tmp_path):
    values = run(write_jsonl(tmp_path / "a.jsonl", ["x" * 500] * 100), tmp_path / "out [1]")
    assert (values["documents"], values["tokens"]) == (100, 50_100)
    assert read_split(tmp_path / "out [1]") == ([ord("x")] * 500 + [EOS]) * 100
    (path,) = glob.glob(values["path"])
    assert runtime.tensorflow().io.gfile.glob(values["path"]) == [path]
    assert path.endswith("_24.tfrecords")
    assert [len(record) for record in read_records(path)] == [2049] * 24


def test_one_file_and_four_workers_give_the_same_bytes_as_one_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_TASKS_BEFORE_WORKERS", 0)
    text = "Let N be 5 , it's fine . <|endoftext|> " + "\n".join(prose(1100))
    (tmp_path / "a.txt").write_text(text, "utf-8")
    gpt2 = load_tokenizer("gpt2")
    for processes in (1, 4):
        run(tmp_path / "a.txt", tmp_path / str(processes), gpt2, processes)
    assert contents(tmp_path / "1") == contents(tmp_path / "4")
    ids = read_split(tmp_path / "4")
    assert ids == [*gpt2.encode(text), 50256]
    assert gpt2.decode(ids[:-1]) == text


def test_end_of_text_in_a_document_separates_only_when_asked(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["a<|endoftext|>b"])
    run(source, tmp_path / "text")
    run(source, tmp_path / "split", reading=ReadOptions(split_on="<|endoftext|>"))
    assert read_split(tmp_path / "text") == [*b"a<|endoftext|>b", EOS]
    assert read_split(tmp_path / "split") == [*b"a", EOS, *b"b", EOS]


@pytest.mark.parametrize(
    ("format", "expected"), [("bin", [70_000, 69_999, 7]), ("tfrecord", [69_999, 7, 70_000])]
)
def test_ids_past_65535_do_not_wrap_around(tmp_path, format, expected):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{id_}": id_ for id_ in range(70_000)}, "w0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    run(
        write_jsonl(tmp_path / "a.jsonl", ["w69999 w7"]),
        tmp_path / "out",
        Tokenizer(backend, "wide"),
        format=format,
    )
    assert read_split(tmp_path / "out") == expected
    assert next(iter_ids(str(tmp_path / "out"))).tolist() == expected


@pytest.mark.parametrize("format", ["tfrecord", "bin"])
def test_dataset_json_holds_each_shards_real_size_and_checksum(tmp_path, format):
    run(
        write_jsonl(tmp_path / "a.jsonl", prose(50)),
        tmp_path,
        format=format,
        shard_size=5000,
        eval_fraction=0.1,
    )
    shards = json.loads((tmp_path / "dataset.json").read_text())["shards"]
    assert len(shards["train"]) > 3
    for shard in shards["train"] + shards["eval"]:
        content = (tmp_path / shard["file"]).read_bytes()
        assert (shard["bytes"], shard["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())


def test_whole_documents_are_held_out_from_all_of_the_corpus(tmp_path):
    documents = prose(400)
    run(write_jsonl(tmp_path / "a.jsonl", documents), tmp_path, eval_fraction=0.1)
    train, held_out = (byte_documents(read_split(tmp_path, split)) for split in ("train", "eval"))
    assert sorted(train + held_out) == sorted(documents)
    for half in (documents[:200], documents[200:]):
        assert len(set(half) & set(held_out)) == pytest.approx(20, abs=10)


@pytest.mark.parametrize("words", [200, 100_000])
def test_a_single_file_has_its_last_part_held_out(tmp_path, words):
    (text,) = prose(1, words)
    (tmp_path / "a.txt").write_text(text, "utf-8")
    run(tmp_path / "a.txt", tmp_path, eval_fraction=0.1)
    train, held_out = read_split(tmp_path), read_split(tmp_path, "eval")
    assert train + held_out == [*text.encode(), EOS]
    assert len(held_out) / len(text.encode()) == pytest.approx(0.1, abs=0.01)


def test_long_documents_that_are_cut_stay_separated_and_lose_nothing(tmp_path):
    documents = prose(3, 40_000)
    run(write_jsonl(tmp_path / "a.jsonl", documents), tmp_path, eval_fraction=0.2)
    starts = byte_documents(read_split(tmp_path))
    tails = [document.removeprefix(start) for document, start in zip(documents, starts, strict=True)]
    assert read_split(tmp_path, "eval") == [*"".join(tails).encode(), EOS]


@pytest.mark.parametrize("processes", [1, 2])
def test_ftfy_repairs_and_counts(tmp_path, monkeypatch, processes):
    monkeypatch.setattr(workers, "_TASKS_BEFORE_WORKERS", 0)
    source = write_jsonl(tmp_path / "a.jsonl", ["schÃ¶n", "fine"])
    values = run(source, tmp_path, processes=processes, cleaning=Cleaning(ftfy=True))
    assert byte_documents(read_split(tmp_path)) == ["schön", "fine"]
    assert values["report"]["converted"] == {"texts by cleaning": 1}


RESUMABLE = {"shard_size": 150_000, "eval_fraction": 0.1, "chunk_size": 100}
KILLED_RUN = f"""
import os, signal, sys
from gpt_mesh import files
from gpt_mesh.data.prepare.options import TokenizeOptions
from gpt_mesh.data.prepare.tokenizing import tokenize
from gpt_mesh.tokenizer import load_tokenizer

def rename(source, target):
    if target.endswith(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
    os.replace(source, target)

files.rename = rename
tokenize([sys.argv[1]], sys.argv[2], load_tokenizer("bytes"), TokenizeOptions(**{RESUMABLE}))
"""


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus").mkdir()
    for part in range(2):
        write_jsonl(tmp_path / "corpus" / f"{part}.jsonl", ["", *prose(900, seed=part)])
    return tmp_path / "corpus"


@pytest.mark.parametrize(
    ("moment", "goes_on"), [("state.json", False), ("train_00004.shard", True), ("train.tail", False)]
)
def test_a_killed_run_ends_with_the_same_bytes_and_report(corpus, tmp_path, capsys, moment, goes_on):
    command = [sys.executable, "-c", KILLED_RUN, corpus, tmp_path / "killed", moment]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="not finished"):
        describe_data(str(tmp_path / "killed"))
    resumed, whole = (run(corpus, tmp_path / name, **RESUMABLE) for name in ("killed", "whole"))
    assert ("Going on after" in capsys.readouterr().err) == goes_on
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")
    assert (resumed["report"], resumed["splits"]) == (whole["report"], whole["splits"])


def test_a_run_goes_on_after_its_broken_line_is_repaired_but_not_with_other_text(corpus, tmp_path, capsys):
    last = corpus / "1.jsonl"
    good = last.read_text() * 3
    last.write_text(good + "oops")
    with pytest.raises(InputError, match=r"1\.jsonl, line 2704"):
        run(corpus, tmp_path / "out", **RESUMABLE)
    with pytest.raises(InputError, match="other input or settings"):
        run(corpus, tmp_path / "out", **RESUMABLE | {"chunk_size": 99})
    last.write_text(good.replace("river", "ocean", 1))
    with pytest.raises(InputError, match=r"1\.jsonl: is not what"):
        run(corpus, tmp_path / "out", **RESUMABLE)
    last.write_text(good)
    for name in ("out", "whole"):
        run(corpus, tmp_path / name, **RESUMABLE)
    assert "Going on after" in capsys.readouterr().err
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["zst", "gz"])
def test_a_file_that_unpacks_too_far_leaves_no_shards_behind(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 6 << 20)
    source = tmp_path / f"a.txt.{kind}"
    source.write_bytes(COMPRESSORS[kind](b"word " * 2_000_000))
    with pytest.raises(InputError, match="unpacks to over 6 MiB"):
        run(source, tmp_path / "out", processes=1, shard_size=500_000)
    assert not (tmp_path / "out").exists()


def test_a_full_disk_is_one_clear_message(corpus, tmp_path, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "sync", full)
    with pytest.raises(RunError, match="No space left"):
        run(corpus, tmp_path / "out")


def test_an_earlier_result_is_replaced_only_when_asked_and_only_by_a_whole_one(tmp_path):
    first, second = (write_jsonl(tmp_path / f"{name}.jsonl", [name * 5000]) for name in "ab")
    (tmp_path / "broken.jsonl").write_text("oops")
    out = tmp_path / "out"
    assert run(first, out) == run(first, out)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.raises(InputError, match="--overwrite"):
        run(second, out)
    with pytest.raises(InputError, match=r"broken\.jsonl"):
        run(tmp_path / "broken.jsonl", out, overwrite=True)
    assert contents(out) == before
    run(second, out, overwrite=True, format="bin")
    assert set(contents(out)) == {"notes.txt", "train_00000.bin", "tokenizer.json", "tokenizer_config.json"}


def test_output_inside_the_input_folder_is_not_read_as_text(tmp_path):
    (tmp_path / "a.txt").write_text("some text " * 500)
    first = run(tmp_path, tmp_path / "out", eval_fraction=0.5)
    assert run(tmp_path, tmp_path / "out", eval_fraction=0.5, overwrite=True) == first


def test_input_with_no_text_is_an_error_that_leaves_nothing_behind(tmp_path):
    with pytest.raises(InputError, match=r"no text to write. Skipped empty documents: 1"):
        run(write_jsonl(tmp_path / "a.jsonl", [""]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["tfrecord", "bin"])
def test_a_dataset_can_be_written_to_a_bucket_and_read_from_it(tmp_path, format):
    documents, folder = prose(30), f"ram://written/{format}"
    run(
        write_jsonl(tmp_path / "a.jsonl", documents),
        folder,
        format=format,
        shard_size=5000,
        eval_fraction=0.2,
    )
    assert sorted(byte_documents([id_ for ids in iter_ids(folder) for id_ in ids.tolist()])) == sorted(
        documents
    )
    assert describe_data(folder)["documents"] == 30
