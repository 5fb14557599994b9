"""Mutated files give a result or a clear error: no traceback, no hang, no runaway memory."""

import contextlib
import json
import random
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from data.token_formats import read_records, write_bare, write_llmc, write_megatron, write_records
from support import ROOT

from gpt_mesh import Config, InputError
from gpt_mesh.checkpoint import native
from gpt_mesh.config import shipped_folder
from gpt_mesh.config.config import FIELDS
from gpt_mesh.config.layout import DIMENSIONS
from gpt_mesh.data import describe_data, iter_ids, open_corpus
from gpt_mesh.inputs import Inputs
from gpt_mesh.planning.layouts import candidates

GPT2_EOS = 50256
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    10**30,
    0.5,
    1e308,
    float("nan"),
    "",
    "x",
    "../x",
    "\0",
    [],
    [[]],
    [1, 2],
    [["global"], 10**9],
    [[["global"], 10**9]],
    {},
    {"a": 1},
]


@contextlib.contextmanager
def result_or_clear_error():
    def hung(*_):
        raise AssertionError("It hangs.")

    signal.signal(signal.SIGVTALRM, hung)
    signal.setitimer(signal.ITIMER_VIRTUAL, 60)
    tracemalloc.start()
    try:
        with contextlib.suppress(InputError):
            yield
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def mutated_bytes(rng, content):
    content = bytearray(content)
    at = rng.randrange(min(len(content), rng.choice([40, len(content)])))
    size = rng.choice([1, 4, 8])
    content[at : rng.choice([at, at + size, at + size, len(content)])] = rng.choice(
        [rng.randbytes(size), b"\xff" * size, bytes(size), b""]
    )
    return bytes(content)


def mutated_json(rng, value):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    key, value = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = mutated_json(rng, value[key])
    return value


def test_configs():
    rng, text = random.Random(0), (shipped_folder() / "gpt3_XL.json").read_bytes()
    for _ in range(1500):
        odd = json.dumps(json.loads(text) | {rng.choice(list(FIELDS)): rng.choice(ODD)}).encode()
        Path("c.json").write_bytes(rng.choice([odd, odd, mutated_bytes(rng, text)]))
        with result_or_clear_error():
            dict(Config.load("c.json"))
    for text in "[" * 10**6, '{"datasets": ' + "[" * 500 + "]" * 500 + "}", '{"lr": ' + "9" * 10**5 + "}":
        Path("c.json").write_text(text)
        with pytest.raises(InputError):
            Config.load("c.json")


def test_layouts():
    rng, legal = random.Random(0), 0
    for _ in range(1000):
        mesh = ",".join(
            f"{axis}:{rng.choice([1, 2, 3, 4, 128])}"
            for axis in rng.sample(["x", "y", "data"], rng.randint(1, 3))
        )
        layout = ",".join(f"{name}:{rng.choice('xy')}" for name in rng.sample(DIMENSIONS, rng.randint(1, 4)))
        mesh, layout = (
            rng.choice([text, text, "auto", mutated_bytes(rng, text.encode()).decode("latin-1")])
            for text in (mesh, layout)
        )
        with result_or_clear_error():
            devices = rng.choice([1, 2, 6, 7, 8])
            found = candidates(Config.load("tiny", mesh_shape=mesh, layout=layout), devices)
            assert {layout.size for layout in found} == {devices}
            legal += 1
    assert legal > 100


def read_all(path):
    """The ids, once every way of reading them has given the same."""
    ids = np.concatenate([np.empty(0, int), *iter_ids(path)])
    description = describe_data(path)
    assert (description["tokens"], description["max_id"]) == (len(ids), ids.max(initial=0))
    corpus = open_corpus(None, path, n_ctx=8)
    targets = [batch["ids"][:, 1:][batch["weights"] == 1] for batch in corpus.held_out(4, n_vocab=50257)]
    evaluated = description["eval_tokens"] or len(ids)
    assert np.concatenate(targets).tolist() == ids[-evaluated + 1 :].tolist()
    return ids.tolist()


@pytest.mark.parametrize(
    ("name", "least_refused"),
    [
        ("records.tfrecords", 80),
        ("llmc.bin", 50),
        ("bare.bin", 40),
        ("megatron.idx", 60),
        ("megatron.bin", 60),
    ],
)
def test_token_files_and_indexes(name, least_refused):
    rng, documents = random.Random(0), [[*range(start, start + 49), GPT2_EOS] for start in range(0, 180, 30)]
    ids = np.concatenate(documents)
    write_records(Path("records.tfrecords"), "text", documents)
    write_llmc(Path("llmc.bin"), ids)
    write_bare(Path("bare.bin"), ids)
    write_megatron(Path("megatron"), documents)
    content, refused = Path(name).read_bytes(), 100
    assert read_all(name) == ids.tolist()
    for _ in range(100):
        Path(name).write_bytes(mutated := mutated_bytes(rng, content))
        with result_or_clear_error():
            found, refused = read_all(name), refused - 1
            if name.endswith(".bin"):  # These have no checksum, so the ids are what the bytes now say.
                stored = np.frombuffer(mutated[1024 * (name == "llmc.bin") :], "<u2").tolist()
                assert [id_ for id_ in found if id_ != GPT2_EOS] == [id_ for id_ in stored if id_ != GPT2_EOS]
            else:
                assert found == ids.tolist()
    assert least_refused <= refused < 100


def test_dataset_manifests():
    shutil.copytree(ROOT / "tests/released/v1/data", "data")
    rng, manifest = random.Random(0), json.loads(Path("data/dataset.json").read_text())
    accepted = 0
    for _ in range(250):
        Path("data/dataset.json").write_text(json.dumps(mutated := mutated_json(rng, manifest)))
        with result_or_clear_error():
            found, accepted = read_all("data"), accepted + 1
            listed = [shard["file"] for split in ("train", "eval") for shard in mutated["shards"][split]]
            assert found == [id_ for name in listed for ids in read_records(f"data/{name}") for id_ in ids]
    assert 100 < accepted < 200


def test_checkpoint_manifests_even_with_a_matching_checksum():
    shutil.copytree(ROOT / "tests/released/v1/run/checkpoint-00000002", "stranger")
    rng, manifest = random.Random(0), json.loads(Path("stranger/checkpoint.json").read_text())
    for _ in range(600):
        mutated = mutated_json(rng, manifest)
        if isinstance(mutated, dict):
            mutated = mutated | {"checksum": native.checksum(mutated)}
        Path("stranger/checkpoint.json").write_text(json.dumps(mutated))
        with result_or_clear_error():
            source = Inputs.stored("stranger", None, {}).source
            assert source.progress.step + source.progress.position + source.progress.loss_scale >= 0
            assert Path("runs", source.name).resolve().parent == Path("runs").resolve()
