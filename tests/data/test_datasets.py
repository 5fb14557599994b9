import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data.token_formats import EOS, byte_documents, chunked, take, write_bare, write_jsonl, write_records
from documents.corpus_files import parquet

from gpt_mesh.data import describe_data, iter_ids, open_corpus
from gpt_mesh.data.prepare import tokenizing
from gpt_mesh.data.prepare.options import TokenizeOptions
from gpt_mesh.documents import tfds as tfds_documents
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import load_tokenizer

TEXT = "".join(f"Line {number} of the text.\n" for number in range(300))


@pytest.fixture(autouse=True)
def working_folder(empty_folder):
    Path("configs/dataset_configs").mkdir(parents=True)
    Path("a.txt").write_text(TEXT)


def tokenized(folder, **options):
    return tokenizing.tokenize(["a.txt"], folder, load_tokenizer("bytes"), TokenizeOptions(**options))


def held_out_targets(corpus):
    return [
        id_ for x in corpus.held_out(3, n_vocab=300) for id_ in x["ids"][:, 1:][x["weights"] == 1].tolist()
    ]


def test_a_text_file_trains_directly_and_is_encoded_once_until_it_changes(monkeypatch):
    corpus = open_corpus("a.txt", default_tokenizer="bytes", n_ctx=16, shuffle=False)
    assert take(corpus, 0, 1, 1).tolist() == [[*TEXT[:17].encode()]]
    assert corpus.train_tokens == pytest.approx(0.9 * len(TEXT), rel=0.01)
    assert held_out_targets(corpus) == [*TEXT[corpus.train_tokens + 1 :].encode(), EOS]
    assert sorted(path.name for path in Path().iterdir()) == ["a.txt", "configs"]
    with monkeypatch.context() as patch:
        patch.setattr(tokenizing, "text_batches", None)
        assert open_corpus("a.txt", tokenizer="bytes", n_ctx=8).fingerprint == corpus.fingerprint
    Path("a.txt").write_text(TEXT.replace("Line 7 ", "Line 8 "))
    assert open_corpus("a.txt", tokenizer="bytes", n_ctx=8).fingerprint != corpus.fingerprint


def test_text_for_evaluation_takes_the_training_datas_tokenizer_and_is_used_whole():
    tokenized("out")
    corpus = open_corpus("out", "a.txt", n_ctx=16)
    assert corpus.named_tokenizer.name == "bytes"
    assert held_out_targets(corpus) == [*TEXT[1:].encode(), EOS]


def test_data_from_another_tokenizer_is_refused():
    tokenized("out")
    with pytest.raises(InputError, match=r"out: was tokenized with bytes.*gpt2"):
        open_corpus("out", tokenizer="gpt2", n_ctx=8)


def test_a_replaced_tokenizer_and_a_partly_matched_dataset_do_not_pass_in_silence(capsys):
    tokenized("out", shard_size=2049)
    corpus = open_corpus("out/train_00000_*", n_ctx=8)
    assert "reading 1 of its 4 train files" in capsys.readouterr().err
    load_tokenizer("gpt2").save("out")
    with pytest.raises(InputError, match=r"out/tokenizer\.json: is not the tokenizer"):
        corpus.tokenizer.encode("text")


def test_a_moved_dataset_opens_by_folder_by_glob_or_as_a_gpt_neo_config():
    tokenized("out", eval_fraction=0.1)
    shutil.copy("out/dataset.json", "configs/dataset_configs/mine.json")
    by_id = open_corpus([["mine", 25, "documents_random", 1.0]], n_ctx=8)
    held_out = held_out_targets(by_id)
    assert by_id.train_tokens + len(held_out) == len(TEXT)
    shutil.move("out", "new [1]")
    for name in ("new [1]", "new [1]/dataset.json", "new [1]/*.tfrecords", "new [1]/*"):
        corpus = open_corpus(name, n_ctx=8)
        assert (corpus.fingerprint, corpus.named_tokenizer.name) == (by_id.fingerprint, "bytes")
    assert held_out_targets(open_corpus(None, "new [1]", n_ctx=8)) == held_out


def test_a_sloppy_gpt_neo_config_works_if_the_ids_fit():
    load_tokenizer("bytes").save("own")
    write_records("train_0_3.tfrecords", "text", chunked(range(99), 33))
    write_records("val_0_1.tfrecords", "text", [[7, 8, 9]])
    config = {
        "path": "train_*.tfrecords",
        "eval_path": "val_*.tfrecords",
        "tokenizer_is_pretrained": False,
        "tokenizer_path": "own/tokenizer.json",
        "n_vocab": 256,
        "eos_id": 256,
        "padding_id": 257,
    }
    Path("configs/dataset_configs/old.json").write_text(json.dumps(config), "utf-16")
    corpus = open_corpus(("old",), n_ctx=49, shuffle=False)
    assert take(corpus, 0, 2, 1).tolist() == [[*range(50)], [*range(49, 99)]]
    assert (held_out_targets(corpus), corpus.named_tokenizer.name) == ([8, 9], "bytes")
    Path("configs/dataset_configs/old.json").write_text(json.dumps(config | {"evalpath": ""}))
    with pytest.raises(InputError, match=r'"evalpath".*"eval_path"'):
        open_corpus("old", n_ctx=8)


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ("data/*.tfrecords", r"data/\*\.tfrecords: no file matches"),
        ("b.txt", 'b.txt: no such file.*"a.txt"'),
        ("opentext", '"openwebtext"'),
        ("pile", "data_prep/pile.py"),
        ("short.bin", "short.bin: has 8 tokens.*9"),
        ("-", "pipe"),
        ([["a.txt", -1]], "weight of a.txt"),
        ([["a.txt", 0]], "every weight is 0"),
        ([["a.txt", 1, 2]], "is not a dataset"),
        ([], "datasets: is not set"),
    ],
)
def test_unusable_data_is_an_error_at_once(datasets, message):
    write_bare("short.bin", range(8))
    with pytest.raises(InputError, match=message):
        open_corpus(datasets, default_tokenizer="bytes", n_ctx=8)


def test_only_completions_count_and_no_example_that_fits_is_cut():
    pairs = [
        {"prompt": f"Q{number}" + "?" * (number % 7), "completion": f" a{number}"} for number in range(30)
    ]
    corpus = open_corpus(write_jsonl("pairs.jsonl", pairs), tokenizer="bytes", n_ctx=32, shuffle=False)
    examples = []
    batches = corpus.batches(0, 30, n_vocab=257)
    for ids, weights, firsts in zip(*next(batches).values(), strict=True):
        texts = byte_documents(ids[: np.flatnonzero(weights)[-1] + 2].tolist())
        assert byte_documents(ids[1:][weights == 1].tolist()) == [text[text.index(" ") :] for text in texts]
        assert (ids[1:][weights == 1] == EOS).sum() == len(texts)
        assert (firsts == (ids[:-1] == ord("Q"))).all()
        examples += texts
    held_out = byte_documents(held_out_targets(corpus))
    assert 0 < len(held_out) < 8
    assert set(examples) == {
        pair["prompt"] + pair["completion"] for pair in pairs if pair["completion"] not in held_out
    }


def test_an_example_longer_than_the_context_keeps_all_of_its_completion(capsys):
    path = write_jsonl("pairs.jsonl", [{"prompt": "p" * 100, "completion": "0123456789" * 3}])
    assert held_out_targets(open_corpus(None, path, tokenizer="bytes", n_ctx=8)) == [*b"0123456789" * 3, EOS]
    assert re.search("1 of 1 examples are longer.* n_ctx=130 fits", capsys.readouterr().err)
    (batch,) = open_corpus(None, path, tokenizer="bytes", n_ctx=130).held_out(1, n_vocab=257)
    assert batch["ids"].tolist() == [[*b"p" * 100, *b"0123456789" * 3, EOS]] and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", parquet(id=[1, 2], prompt=["a", "c"], completion=["b", "d"])),
        ("a.parquet", parquet(Completion=["b", "d"], Prompt=["a", "c"])),
        ("a.jsonl", b'{"Prompt": "a", "Completion": "b"}\n{"completion": "d", "PROMPT": "c"}'),
        ("a.csv", b"Completion;Prompt\nb;a\nd;c\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pairs_read_alike_in_every_format_and_in_any_case(name, content):
    Path(name).write_bytes(content)
    (batch,) = open_corpus(None, name, tokenizer="bytes", n_ctx=2).held_out(2, n_vocab=257)
    assert batch["ids"].tolist() == [[*b"ab", EOS], [*b"cd", EOS]]
    assert batch["weights"].tolist() == [[1, 1], [1, 1]]
    with pytest.raises(InputError, match="give the file itself as `datasets`"):
        tokenizing.tokenize([name], "out", load_tokenizer("bytes"), TokenizeOptions())


def test_a_pair_without_its_completion_names_its_line():
    path = write_jsonl("pairs.jsonl", [{"prompt": "a", "completion": "b"}, {"prompt": "c"}])
    with pytest.raises(InputError, match=r'pairs.jsonl, line 2: "completion"'):
        open_corpus(path, tokenizer="bytes", n_ctx=8)


def test_the_built_in_text_and_tokenizing_need_no_tensorflow(tmp_path):
    script = f"""
import sys
from gpt_mesh.data import open_corpus
corpus = open_corpus("python-docs", tokenizer="bytes", n_ctx=64)
open_corpus({str(tmp_path / "a.txt")!r}, tokenizer="bytes", n_ctx=64)
held_out = sum(batch["weights"].sum() for batch in corpus.held_out(8, n_vocab=257))
print(round(corpus.train_tokens / held_out), "tensorflow" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert output.split() == ["9", "False"]


def test_a_locally_built_tfds_dataset_is_a_source(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    tfds = tfds_documents._tfds()
    documents = [f"Document {number}, café" for number in range(40)]
    tfds.dataset_builders.store_as_tfds_dataset(
        name="local_text",
        version="1.0.0",
        features=tfds.features.FeaturesDict({"text": tfds.features.Text()}),
        split_datasets={
            "train": [(number, {"text": text}) for number, text in enumerate(documents)],
            "validation": [(0, {"text": "Held out"})],
        },
        data_dir=str(tmp_path / "tfds"),
        disable_shuffling=True,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
    )
    tokenizing.tokenize(["tfds:local_text"], "out", load_tokenizer("bytes"), TokenizeOptions())
    assert byte_documents(np.concatenate(list(iter_ids("out"))).tolist()) == documents
    corpus = open_corpus("tfds:local_text", "tfds:local_text@validation", tokenizer="bytes", n_ctx=8)
    assert corpus.train_tokens == describe_data("out")["tokens"]
    assert held_out_targets(corpus) == [*b"eld out", EOS]
    with pytest.raises(InputError, match='"validation"'):
        open_corpus("tfds:local_text@validaton", tokenizer="bytes", n_ctx=8)
    with pytest.raises(InputError, match=r"tfds:no_such_name: .*no dataset has this name"):
        open_corpus("tfds:no_such_name", tokenizer="bytes", n_ctx=8)
