import shutil

import numpy as np
import pytest
from data.token_formats import take, write_llmc
from support import ROOT

from gpt_mesh.checkpoint import upgrade
from gpt_mesh.data import input_fn_batches, open_corpus, order
from gpt_mesh.data.formats import token_file
from gpt_mesh.errors import InputError
from gpt_mesh.host import runtime
from gpt_mesh.inputs import Inputs

N_CTX = 4
COUNT = 2403


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """Blocks of 10 sequences in windows of 16, so that a small corpus has many of both."""
    monkeypatch.setattr(order, "BLOCK_TOKENS", 10 * N_CTX)
    monkeypatch.setattr(order, "WINDOW_BLOCKS", 16)
    monkeypatch.setattr("gpt_mesh.data.corpus._GROUP_TOKENS", 128 * N_CTX)  # Or it would read windows ahead.


@pytest.fixture
def counting(tmp_path):
    """Files in which each id is its own position, so that a sequence tells where it came from."""

    def write(first=0, tokens=COUNT * N_CTX + 1):
        return write_llmc(tmp_path / f"{first}.bin", range(first, first + tokens), wide=True)

    return write


def test_each_epoch_has_each_sequence_once_in_a_fresh_well_mixed_order(counting):
    ids = take(open_corpus(counting(), n_ctx=N_CTX), 0, 1, 2 * COUNT)
    assert (np.diff(ids) == 1).all()
    first, second = (ids[:, 0] // N_CTX).reshape(2, COUNT)
    for epoch in (first, second):
        assert sorted(epoch) == list(range(COUNT))
        assert abs(np.corrcoef(epoch, np.arange(COUNT))[0, 1]) < 0.2
        assert np.mean(np.abs(np.diff(epoch)) < 10) < 0.15
    assert np.mean(first == second) < 0.01
    other_seed = take(open_corpus(counting(), n_ctx=N_CTX, seed=1), 0, 1, COUNT)[:, 0] // N_CTX
    assert np.mean(first == other_seed) < 0.01


@pytest.mark.parametrize("hosts", [1, 2, 3, 6])
def test_an_epoch_is_exact_on_any_number_of_hosts_and_across_a_change_of_batch_size(counting, hosts):
    corpus = open_corpus(counting(tokens=2400 * N_CTX + 1), n_ctx=N_CTX)
    seen = []
    for position, batch_size, steps in ((0, 12, 50), (600, 18, 100)):
        rows = np.arange(batch_size).reshape(hosts, -1)
        parts = [take(corpus, position, batch_size, steps, own).reshape(steps, len(own), -1) for own in rows]
        seen += np.concatenate(parts, axis=1)[..., 0].ravel().tolist()
    assert seen == [*take(corpus, 0, 12, 50)[:, 0], *take(corpus, 600, 18, 100)[:, 0]]
    assert sorted(seen[:600]) == sorted(take(corpus, 0, 600, 1)[:, 0])
    assert sorted(seen) == list(range(0, 2400 * N_CTX, N_CTX))


@pytest.mark.parametrize(
    ("hosts", "batch_size", "is_mixed"), [(2, 64, False), (8, 64, False), (3, 24, False), (4, 96, True)]
)
def test_each_host_reads_its_share_of_the_bytes(counting, monkeypatch, hosts, batch_size, is_mixed):
    monkeypatch.setattr(order, "BLOCK_TOKENS", 32 * N_CTX)
    monkeypatch.setattr(order, "WINDOW_BLOCKS", 64)
    tokens = 601 * 32 * N_CTX
    paths = [counting(first, tokens) for first in (0, tokens)[: 1 + is_mixed]]
    corpus = open_corpus([[path, 1] for path in paths], n_ctx=N_CTX)
    sizes, read = [], token_file.read_range
    monkeypatch.setattr(token_file, "read_range", lambda *call: sizes.append(call[2]) or read(*call))
    steps = len(paths) * tokens // N_CTX // batch_size  # One epoch.
    for rows in np.arange(batch_size).reshape(hosts, -1):
        sizes.clear()
        take(corpus, 0, batch_size, steps, rows, n_vocab=2 * tokens)
        assert 0.95 <= sum(sizes) / (4 * tokens * len(paths) / hosts) <= 1.4


def test_a_run_from_before_the_striped_order_keeps_its_order_and_its_fingerprint(counting):
    # What the release before that order gave for this file.
    stored = "73f1a5c1e7eca209d6780fd5e8e14980"
    firsts = [2020, 7664, 3672, 7672, 6492, 7644, 6508, 4416, 4400, 2896, 2912, 9496]

    def resuming(fingerprint):
        return open_corpus(counting(), n_ctx=N_CTX, resumed=fingerprint, rules=upgrade.rules_of(fingerprint))

    old, new = resuming(stored), resuming(None)
    assert (old.fingerprint, take(old, 1000, 6, 2)[:, 0].tolist()) == (stored, firsts)
    assert new.fingerprint == f"{stored}/order-2/split-2"
    # Runs that are stored in the striped order rely on these in turn.
    firsts = [8924, 1784, 7744, 4916, 4516, 4416, 6496, 2912, 2004, 9480, 1552, 7672]
    for resumed in None, new.fingerprint, f"{stored}/order-2", "that of other data":
        assert take(resuming(resumed), 1000, 6, 2)[:, 0].tolist() == firsts
    with pytest.raises(InputError, match=r"order-3.*Upgrade"):
        resuming(f"{stored}/order-3")


def test_a_released_checkpoint_is_resumed_in_its_order_where_a_new_run_would_be_striped(monkeypatch):
    monkeypatch.setattr(order, "BLOCK_TOKENS", 8)
    shutil.copytree(ROOT / "tests/released/v1", ".", dirs_exist_ok=True)
    inputs = Inputs.stored("run", None, {})
    assert inputs.data.corpus.fingerprint == inputs.source.progress.data_fingerprint
    assert (
        Inputs.fresh(inputs.config).data.corpus.fingerprint
        == f"{inputs.data.corpus.fingerprint}/order-2/split-2"
    )


def test_resuming_far_into_a_run_reads_no_more_than_a_few_windows(counting, monkeypatch):
    corpus = open_corpus(counting(), n_ctx=N_CTX)
    position = 10**12 * COUNT
    expected = take(corpus, position - 5, 1, 7)[5:]
    reads = []
    read = token_file.read_range
    monkeypatch.setattr(token_file, "read_range", lambda *call: reads.append(call) or read(*call))
    np.testing.assert_array_equal(take(corpus, position, 1, 2), expected)
    assert 0 < len(reads) <= 3 * 16


def test_a_mixture_keeps_its_weights_at_every_moment_and_each_part_its_epochs(counting):
    entries = [[counting(0), 5], [counting(20_000, 41), 25, "documents_random", 3.0], [counting(40_000), 2]]
    corpus = open_corpus([*entries, ["never opened", 0]], n_ctx=N_CTX)
    firsts = take(corpus, 0, 1, 2000)[:, 0]
    for source, share in enumerate([0.5, 0.3, 0.2]):
        drawn = np.cumsum(firsts // 20_000 == source)
        assert np.abs(drawn - share * np.arange(1, 2001)).max() <= 2
    small = firsts[firsts // 20_000 == 1].reshape(-1, 10)
    assert (np.sort(small) == np.arange(20_000, 20_040, N_CTX)).all()
    whole = take(corpus, 1234, 7, 3)[:, 0].reshape(3, 7)
    np.testing.assert_array_equal(np.sort(whole), np.sort(firsts[1234:1255].reshape(3, 7)))
    np.testing.assert_array_equal(take(corpus, 1234, 7, 3, [5, 1])[:, 0], whole[:, [5, 1]].ravel())
    late = take(corpus, 10**14, 1000, 1)[:, 0] // 20_000
    np.testing.assert_allclose(np.bincount(late), [500, 300, 200], atol=2)


def test_datasets_without_weights_are_one_stream(counting):
    corpus = open_corpus([counting(0, 6), counting(100, 3)], n_ctx=N_CTX, shuffle=False)
    assert take(corpus, 0, 3, 1).tolist() == [[0, 1, 2, 3, 4], [4, 5, 100, 101, 102], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_held_out_data_counts_each_target_once_at_any_batch_size(counting, batch_size):
    corpus = open_corpus(None, counting(tokens=103), n_ctx=N_CTX)
    batches = list(corpus.held_out(batch_size, n_vocab=103))
    assert all(len(batch["ids"]) == batch_size for batch in batches[:-1])
    assert [id_ for x in batches for id_ in x["ids"][:, 1:][x["weights"] == 1]] == list(range(1, 103))


def test_the_fingerprint_follows_content_and_weights_and_nothing_else(counting, tmp_path):
    def fingerprint(datasets, **settings):
        return open_corpus(datasets, **{"n_ctx": N_CTX} | settings).fingerprint

    a, b = counting(), counting(20_000)
    before = fingerprint(a)
    assert (
        fingerprint(write_llmc(tmp_path / "copy", range(COUNT * N_CTX + 1), True), n_ctx=9, seed=5) == before
    )
    assert (
        fingerprint([[a, 1], [b, 3]]) == fingerprint([[a, 0.25], [b, 0.75]]) != fingerprint([[a, 1], [b, 2]])
    )
    write_llmc(a, [*range(5000), 0, *range(5001, COUNT * N_CTX + 1)], wide=True)
    assert fingerprint(a) != before


SHAPES = {"ids": (5,), "weights": (4,)}


def test_an_input_fn_is_skipped_and_sharded():
    sequences = np.arange(50).reshape(10, 5)
    dataset = runtime.tensorflow().data.Dataset.from_tensor_slices(sequences)
    (batch,) = input_fn_batches(dataset, SHAPES, 50, 3, 4, [2, 3])
    assert batch["ids"].tolist() == sequences[5:7].tolist()
    _, last = input_fn_batches(dataset, SHAPES, 50, 3, 4)
    assert (last["ids"].tolist(), last["weights"].tolist()) == (sequences[7:].tolist(), [[1] * 4] * 3)


def test_a_wrong_input_fn_says_what_is_wanted():
    tf = runtime.tensorflow()
    slices = tf.data.Dataset.from_tensor_slices
    for dataset, message in [
        ([[1] * 5], "returned list"),
        (slices(np.ones((4, 4), int)), "n_ctx . 1 = 5"),
        (slices(np.ones((4, 5))), "integer ids"),
        (slices(np.full((4, 5), 50)), "token id 50"),
        (slices(np.full((4, 5), -3)), "holds -3"),
        (tf.data.Dataset.range(4, 8).map(tf.range), "n_ctx . 1 = 5"),
    ]:
        with pytest.raises(InputError, match=f"input_fn: .*{message}"):
            next(input_fn_batches(dataset, SHAPES, 50, 0, 2))
