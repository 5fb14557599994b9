"""Files that earlier releases wrote. They stay as they are, and every release must open them whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, command, metrics_of

from gpt_mesh import Estimator
from gpt_mesh.data import iter_ids
from gpt_mesh.inputs import Inputs


@pytest.fixture
def expected():
    shutil.copytree(ROOT / "tests/released/v1", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("folder", ["data", "data-bin"])
def test_a_dataset_of_version_1_holds_its_text(expected, folder):
    ids = np.concatenate(list(iter_ids(folder)))
    assert bytes(ids[ids < 256].astype(np.uint8)) == Path("text.txt").read_bytes()


def test_a_checkpoint_of_version_1_gives_its_logits_and_goes_on_with_its_curve(expected):
    estimator = Estimator.load("run")
    np.testing.assert_allclose(
        estimator.logits([list(b"mesh")])[0, -1, 97:105], expected["logits"], atol=1e-5
    )
    np.testing.assert_allclose(metrics_of(estimator.train(), "loss"), expected["losses"], rtol=1e-5)


def test_a_checkpoint_of_version_2_has_its_frozen_weights_and_adapters():
    shutil.copytree(ROOT / "tests/released/v2", ".", dirs_exist_ok=True)
    expected, estimator = (
        json.loads(Path("expected.json").read_text()),
        Estimator.load("run", precision="float32"),
    )
    np.testing.assert_allclose(
        estimator.logits([list(b"mesh")])[0, -1, 97:105], expected["logits"], atol=1e-5
    )
    np.testing.assert_allclose(metrics_of(estimator.train(), "loss"), expected["losses"], rtol=1e-5)


SPLIT_RUNS = [
    *(("splits-9f8367f", name) for name in ("pairs", "chats", "documents", "folder", "mixture")),
    *(("splits-ddd9dc4", name) for name in ("pairs", "folder", "mixture")),
]


def split_run(release, name):
    shutil.copytree(ROOT / "tests/released" / release, ".", dirs_exist_ok=True)
    return f"runs/{name}", json.loads(Path("expected.json").read_text())[name]


def assert_curves(run, expected):
    np.testing.assert_allclose(metrics_of(run, "loss"), expected["losses"], rtol=1e-5)
    np.testing.assert_allclose(metrics_of(run, "eval_loss"), expected["eval_losses"], rtol=1e-5)


def slow_but(*quick):
    return [pytest.param(*run, marks=[] if run in quick else pytest.mark.long) for run in SPLIT_RUNS]


@pytest.mark.parametrize(("release", "name"), SPLIT_RUNS)
def test_a_run_that_was_split_by_place_keeps_its_training_data(release, name, capsys):
    inputs = Inputs.stored(split_run(release, name)[0], None, {})
    assert inputs.data.corpus.fingerprint == inputs.source.progress.data_fingerprint
    assert capsys.readouterr().err.count("training on every split, even") == (name in ("folder", "mixture"))
    assert Inputs.fresh(inputs.config).data.corpus.fingerprint[:32] != inputs.data.corpus.fingerprint


@pytest.mark.parametrize(("release", "name"), slow_but(SPLIT_RUNS[1], SPLIT_RUNS[7]))
def test_a_loaded_run_keeps_its_held_out_records_and_its_order(release, name):
    run, expected = split_run(release, name)
    result = Estimator.load(run).evaluate()
    assert {key: result[key] for key in ("loss", "tokens")} == pytest.approx(expected["held_out"], rel=1e-5)
    Estimator.load(run).train(max_steps=3)
    Estimator.load(run).train()  # From a checkpoint of this release.
    assert_curves(run, expected)


@pytest.mark.parametrize(("release", "name"), slow_but(SPLIT_RUNS[4], SPLIT_RUNS[6]))
def test_the_command_that_began_a_run_goes_on_with_it(release, name, capsys):
    run, expected = split_run(release, name)
    assert command(capsys, "train", f"{name}.json")[0] == 0
    assert_curves(run, expected)


def test_an_earlier_run_whose_data_has_changed_gets_the_split_of_a_new_one(capsys):
    run, _ = split_run("splits-9f8367f", "pairs")
    Path("pairs.jsonl").write_text(Path("pairs.jsonl").read_text().partition("\n")[2])
    inputs = Inputs.stored(run, None, {})
    assert inputs.data.corpus.fingerprint == Inputs.fresh(inputs.config).data.corpus.fingerprint
    assert capsys.readouterr().err.count("may have trained on what is held out") == 1


# Each began under a default that has since changed, or under all of `finetune`'s.
DEFAULT_RUNS = [
    *(("defaults-9f8367f", name) for name in ("records", "texts", "gpt2_small")),
    ("v3", "finetune"),
]


@pytest.mark.parametrize(("release", "name"), DEFAULT_RUNS)
def test_a_run_keeps_the_defaults_that_it_began_with(release, name, capsys):
    run, expected = split_run(release, name)
    result = Estimator.load(run).evaluate()
    assert {key: result[key] for key in ("loss", "tokens")} == pytest.approx(expected["held_out"], rel=1e-5)
    Estimator.load(run).train(max_steps=3)
    status, _, notes = command(capsys, *expected["command"])
    assert status == 0 and "changed" not in notes
    assert_curves(run, expected)


def test_a_run_that_masked_documents_among_pairs_keeps_its_positions(capsys):
    run, expected = split_run("defaults-9f8367f", "masked")
    assert command(capsys, *expected["command"])[0] == 0
    # Its held-out losses are not kept, since they were scored with other positions than it trained with.
    np.testing.assert_allclose(metrics_of(run, "loss"), expected["losses"], rtol=1e-5)


def test_a_record_that_was_broken_since_an_earlier_run_began_is_named(capsys):
    _, expected = split_run("defaults-9f8367f", "records")
    with open("records.jsonl", "a") as file:
        file.write('{"messages": [{"role": 5}]}\n')
    status, _, notes = command(capsys, *expected["command"])
    assert status == 2 and "records.jsonl, line 29, message 1: the role is 5" in notes
