"""The frozen bundle that a run's checkpoints share: every checkpoint that is marked complete loads."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoint.test_hugging_face import saved
from support import ROOT, TWO_BY_TWO, command, random_input_fn, small, weights_of

from gpt_mesh import Estimator, InputError, files
from gpt_mesh.checkpoint import lookup, native
from gpt_mesh.checkpoint.native import sharing, writing
from gpt_mesh.checkpoint.native.retention import Retention
from gpt_mesh.errors import RunError

LORA = {"lora_rank": 2, "lora_targets": "v_proj", "model_path": "run", "steps_per_checkpoint": 1}


def tensors_of(model):
    """All that a checkpoint holds, in float32."""

    def read(source):
        return {
            name: np.float32(source.read(name, tuple(shape), tuple(slice(0, size) for size in shape)))
            for name, shape in source.manifest["tensors"].items()
        }

    return lookup.open_model(str(model)).reading(read)


def assert_all_hold(expected, run="run", steps=None):
    """Without any help from elsewhere."""
    assert steps in (None, native.checkpoint_steps(run))
    for folder in native.checkpoint_folders(run):
        native.Checkpoint.open(folder).verify()
        tensors = tensors_of(folder)
        np.testing.assert_equal(
            *({x: y[x] for x in expected if "lora" not in x} for y in (tensors, expected))
        )


def flip(path):
    with open(path, "r+b") as file:
        middle = file.seek(os.path.getsize(path) // 2)
        two = file.read(2)
        file.seek(middle)
        file.write(bytes(byte ^ 0xFF for byte in two))


def cut(path):
    os.truncate(path, 1000)


def newest(pattern):
    return sorted(Path("run").glob(f"checkpoint-*/{pattern}"))[-1]


def edit_marker(folder, **fields):
    path = Path(folder, "checkpoint.json")
    manifest = json.loads(path.read_text()) | fields
    path.write_text(json.dumps(manifest | {"checksum": native.checksum(manifest)}))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with the model `theirs`, and `run`, which has tuned it on a mesh in bfloat16."""
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        saved("llama", config={"num_hidden_layers": 1})
        config = small(**LORA, **TWO_BY_TWO, init_from="theirs", precision="bfloat16", train_steps=2)
        Estimator(config).train(random_input_fn)
        for checkpoint in native.checkpoint_folders("run"):  # Each test has its own copy of the base.
            edit_marker(checkpoint, origins=["theirs"])
        return folder, tensors_of("run")


@pytest.fixture
def expected(tuned):
    """The tensors of a copy of that run, whose checkpoints share their frozen files as the run's own do."""
    shutil.copytree(tuned[0], ".", dirs_exist_ok=True)
    for path in Path("run/checkpoint-00000001").glob("frozen.*"):
        path.unlink()
        os.link(f"run/checkpoint-00000002/{path.name}", path)
    return tuned[1]


@pytest.mark.parametrize(
    ("first", "then"),
    [("float16", "float32"), pytest.param("float32", "bfloat16", marks=pytest.mark.long)],
)
def test_a_run_that_changes_its_precision_keeps_its_frozen_weights(first, then):
    config = small(**LORA, precision=first)
    before = weights_of(Estimator(config).train(random_input_fn, max_steps=1))
    Estimator(config.replace(precision=then)).train(random_input_fn)
    assert_all_hold(before, steps=[1, 2, 3])
    assert len({path.stat().st_ino for path in Path("run").glob("*/frozen.index")}) == 1


@pytest.mark.parametrize("claimed", ["float32", "float16"])
def test_a_checkpoint_of_version_2_opens_though_its_marker_has_a_later_precision(claimed):
    shutil.copytree(ROOT / "tests/released/v2", ".", dirs_exist_ok=True)
    folder = "run/checkpoint-00000002"
    before, types = tensors_of(folder), native.Checkpoint.open(folder).manifest["frozen"]
    edit_marker(folder, frozen={name: kind.replace("bfloat16", claimed) for name, kind in types.items()})
    np.testing.assert_equal(tensors_of(folder), before)


def test_checkpoints_are_whole_whatever_happens_to_the_one_before(monkeypatch):
    def unseen():
        """As a disk's own decay does, it leaves the time alone."""
        times = (path := newest("frozen.data-*")).stat()
        flip(path)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        monkeypatch.setattr(sharing, "_LOCAL_BYTES_PER_SECOND", 1e18)

    actions = [
        lambda: newest("frozen.index").parent.rename("moved"),
        lambda: newest("frozen.data-*").unlink(),
        lambda: flip(newest("frozen.index")),
        lambda: cut(newest("frozen.data-*")),
        lambda: flip(newest("frozen.data-*")),
        unseen,
    ]
    monkeypatch.setattr(sharing, "_LOCAL_BYTES_PER_SECOND", 1e-6)
    save, whole = writing.Saver.save, []

    def meddling(saver, progress, *arguments):
        save(saver, progress, *arguments)
        saver.wait()
        native.Checkpoint.open(native.folder_of("run", progress.step)).verify()
        whole.append(progress.step)
        if actions:
            actions.pop(0)()

    monkeypatch.setattr(writing.Saver, "save", meddling)
    run = Estimator(small(**LORA, train_steps=7, keep_checkpoints=1)).train(random_input_fn)
    assert whole == [1, 2, 3, 4, 5, 6, 7]
    stored, weights = tensors_of("run"), weights_of(run)
    np.testing.assert_equal({name: stored[name] for name in weights}, weights)


def test_a_checkpoint_that_lacks_a_part_is_not_marked_and_displaces_none(one_device, monkeypatch):
    config, write = one_device.copy("run"), writing._write
    monkeypatch.setattr(
        writing, "_write", lambda parts, prefix: write({x: y[1:] for x, y in parts.items()}, prefix)
    )
    with pytest.raises(RunError, match=r"would not load.*lacks a tensor"):
        Estimator(config.replace(keep_checkpoints=1)).train(random_input_fn, max_steps=4)
    assert native.checkpoint_steps("run") == [3]


@pytest.mark.parametrize("lose", [lambda path: path.parent.rename("moved"), Path.unlink, flip])
def test_nothing_is_pruned_for_a_checkpoint_that_is_lost(expected, lose):
    retention = Retention("run", keep=1)
    lose(newest("tensors.index"))
    retention.prune(None)
    assert native.is_complete("run/checkpoint-00000001")


@pytest.mark.parametrize(
    ("name", "damage"),
    [("frozen.data-*", flip), ("frozen.data-*", cut), ("frozen.data-*", Path.unlink), ("frozen.index", flip)],
)
def test_damaged_frozen_weights_come_back_from_init_from(expected, capsys, name, damage):
    damage(newest(name))
    np.testing.assert_equal(tensors_of("run"), expected)
    assert f"read from {Path('theirs').resolve()}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "run"],
        ["export", "run", "--output-dir", "out"],
        ["export", "run", "--output-dir", "out", "--format", "peft"],
        ["eval", "run", "--data", "text.txt"],
        pytest.param(["sample", "run", "--max-new-tokens", "1"], marks=pytest.mark.long),
    ],
)
def test_each_command_finds_them(expected, capsys, arguments):
    Path("text.txt").write_text("Some text to score.")
    flip(newest("frozen.data-*"))
    status, _, error = command(capsys, *arguments)
    assert status == 0 and "before it" not in error and "frozen weights are read from" in error, error


def test_a_run_goes_on_from_damaged_frozen_weights_and_saves_them_anew(expected):
    flip(newest("frozen.data-*"))
    Estimator.load("run", keep_checkpoints=1, train_steps=3).train(random_input_fn)
    assert_all_hold(expected, steps=[3])


@pytest.mark.parametrize("name", ["frozen.data-*", "frozen.index"])
def test_a_base_with_other_weights_is_not_taken_for_the_first(expected, capsys, name):
    flip(path := newest(name))
    damaged = path.read_bytes()
    saved("llama", config={"num_hidden_layers": 1, "initializer_range": 0.5})
    with pytest.raises(
        InputError, match=r"is damaged.*put the model that the run started from back at theirs"
    ):
        tensors_of("run")
    assert command(capsys, "inspect", "run")[0] == 2 and path.read_bytes() == damaged


def test_frozen_weights_of_version_2_that_were_drawn_come_back_from_the_seed():
    shutil.copytree(ROOT / "tests/released/v2", ".", dirs_exist_ok=True)
    before = tensors_of("run")
    flip(newest("frozen.data-*"))
    np.testing.assert_equal(tensors_of("run"), before)


def test_on_a_bucket_each_checkpoint_has_a_copy_that_can_stand_in_for_another(expected):
    shutil.rmtree("theirs")
    for path in Path("run").glob("*/*"):
        files.make_dirs(f"ram://copies/{path.parent}")
        content = path.read_bytes()
        is_hit = path == newest("frozen.data-*")
        files.write_bytes(f"ram://copies/{path}", content[::-1] if is_hit else content)
    np.testing.assert_equal(tensors_of("ram://copies/run"), expected)
