"""Which records a run holds out, and which it trains on."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from data.token_formats import EOS, byte_documents, read_split, take
from support import command

from gpt_mesh.data import open_corpus
from gpt_mesh.data.prepare.split_names import by_name
from gpt_mesh.data.sources import splitting
from gpt_mesh.documents.inputs import Input
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import templates

KINDS = {
    "pairs": lambda n: {"prompt": "Count", "completion": f"<{n}>"},
    "conversations": lambda n: {
        "messages": [{"role": "user", "content": "Count"}, {"role": "assistant", "content": f"<{n}>"}]
    },
    "documents": lambda n: {"text": f"Count <{n}>."},
}
kinds = pytest.mark.parametrize("kind", KINDS)


def write(path, kind, numbers):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(KINDS[kind](n)) + "\n" for n in numbers))
    return path


def corpus_of(datasets, eval_datasets=None, **settings):
    defaults = {"tokenizer": "bytes", "n_ctx": 1, "shuffle": False}
    return open_corpus(
        datasets,
        eval_datasets,
        adapt=lambda one: templates.with_template(one, "chatml"),
        **defaults | settings,
    )


def numbers_in(text):
    return {int(part.partition(">")[0]) for part in text.split("<")[1:]}


def targets(corpus, batches):
    ids = np.concatenate([[EOS], *(batch["ids"][:, 1:][batch["weights"] > 0] for batch in batches)])
    return numbers_in(corpus.tokenizer.decode(ids[ids != corpus.tokenizer.eos_id].tolist()))


def sides(corpus):
    """The numbers of the records that one epoch learns, and of those that are held out."""
    epoch = next(corpus.batches(0, corpus.sequences_per_epoch, n_vocab=60000))
    return targets(corpus, [epoch]), targets(corpus, corpus.held_out(64, n_vocab=60000))


@pytest.mark.parametrize(
    ("trained", "held_out", "unused"),
    [
        ("train.jsonl README.md", "validation.jsonl", "test.jsonl"),
        ("train.jsonl", "test.jsonl", ""),
        ("Train.CSV", "Dev.csv", "Test.csv"),
        ("train/data-00000-of-00001.arrow", "validation/data-00000-of-00001.arrow", "test/data-0.arrow"),
        ("a/train-00000-of-00002.parquet a/train-00001-of-00002.parquet", "a/test-0-of-1-5f3a.parquet", ""),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("train.txt vocabulary.txt", "val.txt", ""),
        ("train/test_match.txt train/b.txt", "test/train_times.txt", ""),
        ("train_sft.jsonl.gz", "validation_matched.jsonl validation_mismatched.jsonl", "test_v2.jsonl"),
        ("eval_set_train.csv", "eval_set_test.csv", ""),
        ("trainset.json", "devset.json", "testset.json"),
        ("test_drives/train.jsonl cars/train.jsonl", "cars/test.jsonl", ""),
        ("00.jsonl.zst 01.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"),
        # None of these is a dataset in splits.
        ("essay.txt dev-notes.txt test_plan.md", "", ""),
        ("train-times.txt dev-notes.txt", "", ""),
        ("train.py test.py test_utils.py", "", ""),
        ("bus.txt car.txt ship.txt test.txt train.txt", "", ""),
        ("guide.md dev/setup.md test/plan.md", "", ""),
        ("reviews.jsonl test_results.jsonl", "", ""),
        ("train.jsonl contest.jsonl interval.jsonl", "", ""),
        ("validation.jsonl test.jsonl", "", ""),
    ],
)
@pytest.mark.parametrize("folder", ["test", "gs://dev/train"])
def test_the_names_of_files_tell_their_split(folder, trained, held_out, unused):
    parts = [
        [Input(f"{folder}/{name}", 100) for name in part.split()] for part in (trained, held_out, unused)
    ]
    assert list(by_name([source for part in parts for source in part])) == parts


@kinds
@pytest.mark.parametrize("layout", ["data/{}.jsonl", "data/{}/part-0.jsonl"])
def test_validation_is_held_out_and_test_is_never_trained_on(kind, layout, capsys):
    train, validation, test = {*range(30)}, {*range(100, 105)}, {*range(200, 205)}
    for split, numbers in {"train": train, "validation": validation, "test": test}.items():
        write(layout.format(split), kind, numbers)
    for name in "data", "data/**/*.jsonl":
        assert sides(corpus_of(name)) == (train, validation)
        assert f"{layout.format('test')} is for testing" in capsys.readouterr().err
    assert sides(corpus_of("data", write("other.jsonl", kind, [7000]))) == (train, {7000})
    assert sides(corpus_of("other.jsonl", "data")) == ({7000}, validation)
    os.remove(layout.format("validation"))
    assert sides(corpus_of("data")) == (train, test)


def test_tokenize_keeps_a_folders_splits_unless_its_files_are_named(capsys):
    for number, split in enumerate(["train", "validation", "test"]):
        write(f"data/{split}.jsonl", "documents", [number])
    write("other.jsonl", "documents", [3])

    def tokenized(*arguments):
        assert (
            command(capsys, "tokenize", *arguments, "--output-dir=out", "--tokenizer=bytes", "--overwrite")[0]
            == 0
        )
        return [numbers_in("".join(byte_documents(read_split("out", split)))) for split in ("train", "eval")]

    assert tokenized("data") == [{0}, {1}]
    assert tokenized("other.jsonl", "data/*.jsonl") == [{0, 3}, {1}]
    assert tokenized("data", "--eval-input", "other.jsonl") == [{0}, {3}]
    assert tokenized("data/train.jsonl", "data/test.jsonl") == [{0, 2}, set()]


@kinds
def test_copies_fall_on_one_side(kind):
    for numbers in [*range(20)] * 2, [n for n in range(20) for _ in range(3)]:
        trained, held_out = sides(corpus_of(write("a.jsonl", kind, numbers)))
        assert held_out and trained == {*numbers} - held_out != set()
    for few in [1], [1, 2]:  # Holding out one of so few would lose half of what is taught.
        assert sides(corpus_of(write("a.jsonl", kind, few * 20))) == ({*few}, set())


@kinds
def test_a_records_side_follows_from_its_content(kind):
    trained, held_out = sides(corpus_of(write("a.jsonl", kind, range(120))))
    assert 6 <= len(held_out) <= 20 and trained == {*range(120)} - held_out
    for numbers in range(1, 120), range(119, 50, -1), range(0, 200, 2):
        now = sides(corpus_of(write("a.jsonl", kind, numbers)))[1]
        assert now & {*range(120)} == held_out & {*numbers}
    if (
        kind != "conversations"
    ):  # A conversation goes where a pair of the same texts does, under any template.
        assert sides(corpus_of(write("a.jsonl", kind, range(120)), tokenizer="gpt2"))[1] == held_out
    else:
        assert sides(corpus_of(write("a.jsonl", "pairs", range(120))))[1] == held_out


@pytest.mark.parametrize("kind", ["pairs", "documents"])
def test_a_run_never_holds_out_what_it_has_trained_on(kind, monkeypatch, capsys):
    """Even where less data would have a larger share held out, or none would be left."""
    monkeypatch.setattr(splitting, "HELD_OUT_EXAMPLES", 10)
    monkeypatch.setattr(splitting, "HELD_OUT_BYTES", 250)
    corpus = corpus_of(write("a.jsonl", kind, range(300)))
    trained, held_out = sides(corpus)
    assert 2 <= len(held_out) <= 15
    for numbers in range(100), sorted(trained)[:15], range(600), sorted(trained)[:4], range(300):
        capsys.readouterr()
        corpus = corpus_of(write("a.jsonl", kind, numbers), resumed=corpus.fingerprint)
        now_trained, now_held_out = sides(corpus)
        assert not now_held_out & trained and now_trained | now_held_out == {*numbers}
        assert len(numbers) != 15 or "nothing is held out" in capsys.readouterr().err
        assert corpus_of("a.jsonl", resumed=corpus.fingerprint).fingerprint == corpus.fingerprint
        trained |= now_trained


@kinds
def test_small_data_has_a_held_out_part(kind):
    trained = sorted(sides(corpus_of(write("a.jsonl", kind, range(40))))[0])
    assert len(sides(corpus_of(write("a.jsonl", kind, trained)))[1]) == 1


def test_each_of_a_few_documents_gives_its_last_tenth():
    Path("books").mkdir()
    for letter in "abc":
        Path(f"books/{letter}.txt").write_text(letter * 900 + letter.upper() * 100)
    corpus = corpus_of("books")
    assert byte_documents(take(corpus, 0, corpus.sequences_per_epoch, 1)[:, 0].tolist()) == [
        "a" * 900,
        "b" * 900,
        "c" * 899,
    ]
    (batch,) = corpus.held_out(300, n_vocab=257)
    assert bytes(batch["ids"][:, 0].tolist()) == b"A" * 100 + b"B" * 100 + b"C" * 100


@kinds
def test_records_that_are_on_both_sides_are_counted_in_one_line(kind, capsys):
    write("data/train.jsonl", kind, range(20))
    write("data/validation.jsonl", kind, range(17, 25))
    for names in ["data"], ["data/train.jsonl", "data/validation.jsonl"]:
        corpus_of(*names)
        assert capsys.readouterr().err.count("3 of its 8 held-out records are also trained on") == 1
    corpus_of("data/train.jsonl", write("clean.jsonl", kind, range(20, 25)))
    assert "trained on" not in capsys.readouterr().err


@kinds
def test_the_held_out_fingerprint_follows_the_held_out_content_and_its_weights(kind):
    a, b = write("a.jsonl", kind, range(40)), write("b.jsonl", kind, range(40, 80))

    def fingerprint(*names, **settings):
        return corpus_of(*names, **settings).held_out_fingerprint

    before, (trained, held_out) = fingerprint(a), sides(corpus_of(a))
    assert fingerprint(shutil.copy(a, "copy.jsonl"), n_ctx=50, packed=False) == before
    assert fingerprint(write("c.jsonl", kind, sorted({*range(40)} - {min(trained)}))) == before
    assert fingerprint(write("c.jsonl", kind, sorted({*range(40)} - {min(held_out)}))) != before
    assert (
        fingerprint([[a, 1], [b, 3]]) == fingerprint([[a, 0.25], [b, 0.75]]) != fingerprint([[a, 1], [b, 2]])
    )
    assert fingerprint(a, b) == fingerprint("c.jsonl", b) != fingerprint(b, a)


def test_a_run_with_a_split_of_a_later_release_is_refused():
    corpus = corpus_of(write("a.jsonl", "pairs", range(20)))
    with pytest.raises(InputError, match=r"split-3.*Upgrade"):
        corpus_of("a.jsonl", resumed=corpus.fingerprint.replace("split-2", "split-3"))


@kinds
def test_inspect_shows_the_split_of_a_run(kind, capsys):
    for name in write("a.jsonl", kind, range(40)), os.path.dirname(write("b/train.jsonl", kind, range(9))):
        write("b/test.jsonl", kind, range(9, 12))
        shown = json.loads(
            command(capsys, "inspect", name, "tokenizer=bytes", "chat_template=chatml", "--json")[1]
        )
        corpus = corpus_of(name)
        assert (
            corpus.description
            == f"{name}: {shown['train_tokens']:,} tokens, {shown['eval_tokens']:,} held out"
        )
        if kind != "documents":
            assert [shown["train_records"], shown["eval_records"]] == list(map(len, sides(corpus)))
            assert "<0>" in "".join(part["text"] for part in shown["example"])


def test_inspect_shows_the_examples_lengths_and_takes_columns_and_an_encoding(capsys):
    rows = "".join(f"{'?' * length},é\n" for length in range(1, 201))
    Path("a.csv").write_bytes(f"in,out\n{rows}".encode("mac-roman"))
    keys = ["tokenizer=bytes", "columns.prompt=in", "columns.completion=out", "encoding=mac-roman"]
    status, out, _ = command(capsys, "inspect", "a.csv", *keys)
    shown = dict(line.split()[:2] for line in out.splitlines() if "_length" in line)
    assert shown == {"min_length": "3", "median_length": "102", "p99_length": "200", "max_length": "202"}
    assert status == 0 and "?[[é<|endoftext|>]]" in out
