import argparse
import json
from pathlib import Path

import pytest
import support
from data.token_formats import EOS, byte_documents, read_split, write_jsonl

from gpt_mesh.cli import data
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import load_tokenizer


@pytest.fixture(autouse=True)
def corpus(empty_folder):
    write_jsonl("a.jsonl", ["one", "", "thrée"])


def command(name, line):
    parser = argparse.ArgumentParser()
    getattr(data, f"add_{name}")(parser)
    getattr(data, f"run_{name}")(parser.parse_args(line.split()))


def test_the_report_accounts_for_what_went_in_came_out_and_was_skipped(capsys):
    Path("b.jsonl").write_text('oops\n{"text": "four"}')
    command("tokenize", "a.jsonl b.jsonl --output-dir out --tokenizer bytes --skip-bad")
    assert capsys.readouterr().out.splitlines() == [
        "Read      3 documents, 12 characters, 16 tokens with end-of-text",
        "Wrote     3 documents, 16 tokens to out (tfrecord, tokenizer bytes)",
        "Skipped empty documents: 1 (first: a.jsonl, line 2)",
        "Skipped broken records: 1 (first: b.jsonl, line 1)",
    ]


def test_a_file_that_is_held_out_is_not_also_trained_on():
    write_jsonl("valid.jsonl", ["kept back"])
    command("tokenize", ". --output-dir out --tokenizer bytes --eval-input valid.jsonl")
    assert byte_documents(read_split("out")) == ["one", "thrée"]
    assert byte_documents(read_split("out", "eval")) == ["kept back"]


@pytest.mark.parametrize(
    "flag",
    [
        "--eval-fraction 1",
        "--eval-fraction nan",
        "--chunk-size 0",
        "--processes 0",
        "--encoding hex",
        "--output-dir a.jsonl",
    ],
)
def test_a_bad_value_names_its_flag_and_writes_nothing(flag):
    with pytest.raises(InputError, match=flag.split()[0]):
        command("tokenize", f"a.jsonl --output-dir out --tokenizer bytes {flag}")
    assert not Path("out").exists()


def test_inspect_prints_counts_and_every_id(capsys):
    command("tokenize", "a.jsonl --output-dir out --tokenizer bytes --chunk-size 3")
    capsys.readouterr()
    ids = [*b"one", EOS, *"thrée".encode(), EOS]

    def inspect(*flags):
        return support.command(capsys, "inspect", "out", *flags)[1]

    assert (
        json.loads(inspect("--json", "--ids")).items() >= {"documents": 2, "tokens": 11, "ids": ids}.items()
    )
    assert inspect("--ids").split() == list(map(str, ids))
    assert inspect().split()[:4] == ["documents", "2", "tokens", "11"]


def test_train_tokenizer_on_one_file_leaves_the_folders_other_files_alone():
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    command("train_tokenizer", "a.jsonl --output-dir out --vocab-size 262")
    assert (load_tokenizer("out").n_vocab, Path("out/notes.txt").read_text()) == (262, "mine")
    with pytest.raises(InputError, match="--overwrite"):
        command("train_tokenizer", "a.jsonl --output-dir out --vocab-size 260")
    command("tokenize", "a.jsonl --output-dir out --tokenizer out")
    assert load_tokenizer("out").decode(read_split("out")) == "one<|endoftext|>thrée<|endoftext|>"


@pytest.mark.parametrize(
    ("line", "message"),
    [("a.jsonl --vocab-size 257", "258"), ("bad.jsonl --vocab-size 300", "bad.jsonl, line 1")],
)
def test_train_tokenizer_refuses_bad_input_clearly(line, message):
    Path("bad.jsonl").write_text("oops")
    with pytest.raises(InputError, match=message):
        command("train_tokenizer", f"{line} --output-dir out")
