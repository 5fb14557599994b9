"""Using a run's folder while the run goes on, and removes its older checkpoints."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoint.test_frozen import edit_marker
from support import command, small, weights_of

from gpt_mesh import Estimator, InputError, files, hub
from gpt_mesh.checkpoint import lookup, native
from gpt_mesh.checkpoint.native import checkpoint

OLD, NEW = "run/checkpoint-00000001", "run/checkpoint-00000002"


@pytest.fixture(scope="module")
def two_checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned")
    (folder / "text.txt").write_text("".join(f"Line {n} of the text.\n" for n in range(100)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPT_MESH_CACHE", str(folder / "cache"))
        keys = {"train_steps": 2, "steps_per_checkpoint": 1, "eval_steps": 1}
        run = Estimator(small(model_path=folder / "run", datasets=folder / "text.txt", **keys)).train()
    return folder / "run", weights_of(run)


@pytest.fixture
def prune(two_checkpoints, monkeypatch):
    """The run is at step 1. This function takes it to step 2."""
    for name in "download", "is_cached":
        monkeypatch.setattr(hub, name, lambda *arguments: pytest.fail(f"The hub was asked for {arguments}."))
    shutil.copytree(two_checkpoints[0], "run")
    Path(NEW).rename("next")

    def save_and_prune():
        if Path("next").exists():
            Path("next").rename(NEW)
            shutil.rmtree(OLD)

    return save_and_prune


def before_call(monkeypatch, owner, name, action, number=0):
    function, calls = getattr(owner, name), itertools.count()

    def patched(*arguments, **options):
        if next(calls) == number:
            action()
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, patched)


@pytest.mark.parametrize("best", [False, True])
@pytest.mark.parametrize("moment", ["listed", "marker", "checksum", "tokenizer", "opened"])
def test_the_newest_is_used_whenever_the_chosen_one_goes(
    two_checkpoints, prune, monkeypatch, capsys, moment, best
):
    patches = {
        "listed": (lookup, "_open"),
        "marker": (native.Checkpoint, "of"),
        "checksum": (checkpoint, "sha256"),
        "tokenizer": (files, "read_bytes"),
    }
    if moment in patches:
        before_call(monkeypatch, *patches[moment], prune)
    estimator = Estimator.load("run", best=best)
    assert Path(OLD).exists() == (moment == "opened")
    prune()
    np.testing.assert_equal(weights_of(estimator), two_checkpoints[1])
    estimator.export("out")
    assert Path("out/tokenizer.json").read_bytes() == Path(NEW, "tokenizer.json").read_bytes()
    assert "damaged" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [["eval"], ["sample", "--max-new-tokens", "2", "--prompt", "Line"], ["export", "--output-dir", "out"]],
)
def test_a_command_goes_on_to_the_newest_and_says_so(prune, monkeypatch, capsys, arguments):
    before_call(monkeypatch, Estimator, "__init__", prune)
    status, out, error = command(capsys, arguments[0], "run", *arguments[1:])
    assert status == 0 and f"{OLD} has been removed. Using {NEW}." in error, error
    if arguments == ["eval"]:
        assert out == command(capsys, "eval", NEW)[1]


def test_a_new_run_starts_from_the_newest(two_checkpoints, prune):
    estimator = Estimator(small(init_from="run", n_vocab=257))
    prune()
    np.testing.assert_equal(weights_of(estimator), two_checkpoints[1])


@pytest.mark.parametrize("can_hold", [True, False])
def test_weights_never_come_from_two_checkpoints(two_checkpoints, prune, monkeypatch, can_hold):
    expected = weights_of(Estimator.load(OLD)) if can_hold else two_checkpoints[1]
    if not can_hold:  # As on a bucket.
        monkeypatch.setattr("os.symlink", lambda *_: open("absent"))  # noqa: SIM115
    with monkeypatch.context() as patch:
        before_call(patch, checkpoint, "read_bundle", prune, number=5)
        Estimator.load("run").export("out")
    assert not Path(OLD).exists()
    np.testing.assert_equal(weights_of(Estimator.load("out")), expected)


def test_no_other_checkpoint_stands_in_for_one_that_was_named(prune):
    estimator = Estimator.load(OLD)
    prune()
    for use in lambda: estimator.export("out"), lambda: estimator.logits([[1]]):
        with pytest.raises(InputError, match=f"{OLD}:? is no longer there"):
            use()


def test_another_model_in_the_same_folder_does_not_stand_in(prune):
    estimator = Estimator.load("run")
    prune()
    edit_marker(NEW, config=native.Checkpoint.open(NEW).manifest["config"] | {"norm_epsilon": 0.1})
    with pytest.raises(InputError, match=f"{OLD}: is no longer there"):
        estimator.logits([[1]])
