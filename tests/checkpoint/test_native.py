import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from support import TWO_BY_TWO, assert_same_bits, metrics_of, random_input_fn, small, trained, weights_of

from gpt_mesh import Estimator, Hook, InputError
from gpt_mesh.checkpoint import native
from gpt_mesh.checkpoint.native import writing
from gpt_mesh.checkpoint.source import DamagedError
from gpt_mesh.mesh.shim import tf


def names_in(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_slices_are_stored_as_whole_unpadded_tensors_that_plain_tensorflow_reads():
    run = trained(**TWO_BY_TWO, model_path="my run [1]")
    shutil.copytree("my run [1]", "plain")
    reader = tf.train.load_checkpoint("plain/checkpoint-00000003/tensors")
    assert reader.get_variable_to_shape_map()["token_embedding/adam_m"] == [257, 32]
    np.testing.assert_equal({name: reader.get_tensor(name) for name in weights_of(run)}, weights_of(run))
    np.testing.assert_equal(weights_of(Estimator.load("my run [1]")), weights_of(run))


def test_large_tensors_are_stored_in_pieces_and_read_a_slice_at_a_time(monkeypatch):
    monkeypatch.setattr(writing, "PIECE_ELEMENTS", 1000)
    run, sizes, read = trained(), [], native.Checkpoint.read

    def recorded(self, name, shape, region):
        value = read(self, name, shape, region)
        sizes.extend([np.prod(value.shape) / np.prod(shape)] * name.endswith("weight"))
        return value

    monkeypatch.setattr(native.Checkpoint, "read", recorded)
    loaded = Estimator.load(run.config.model_path, **TWO_BY_TWO, shard_state="all")
    np.testing.assert_equal(weights_of(loaded), weights_of(run))
    assert set(sizes) == {0.25}
    native.Checkpoint.open(f"{run.config.model_path}/checkpoint-00000003").verify()


def test_a_checkpoint_without_its_marker_is_moved_aside_and_made_again(one_device):
    config = one_device.copy("run", steps_per_checkpoint=2)
    Path("run/checkpoint-00000003/checkpoint.json").unlink()
    assert_same_bits(Estimator.load("run").train(random_input_fn), one_device.run())
    assert Estimator(config).inputs.progress.step == 3
    assert "checkpoint-00000003.damaged" in names_in("run")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tensors.data-*", flip_a_bit),
        ("tensors.data-*", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("tensors.index", flip_a_bit),
        ("checkpoint.json", flip_a_bit),
        ("tokenizer.json", Path.unlink),
    ],
)
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_it_used(one_device, capsys, name, damage):
    config = one_device.copy("run", steps_per_checkpoint=2)
    damage(next(Path("run/checkpoint-00000003").glob(name)))
    resumed = Estimator(config).train(random_input_fn, max_steps=4)
    err = capsys.readouterr().err
    assert "checkpoint-00000003" in err and "Using the checkpoint before it" in err
    assert names_in("run") == ["checkpoint-00000002", "checkpoint-00000003.damaged", "checkpoint-00000004"]
    assert_same_bits(resumed, one_device.run({"train_steps": 4}))


def test_a_run_whose_only_checkpoint_is_damaged_stops_and_touches_nothing(one_device):
    config = one_device.copy("run")
    flip_a_bit(next(Path("run").glob("*/tensors.data-*")))
    with pytest.raises(InputError, match="checkpoint-00000003/tensors: is damaged"):
        Estimator(config).train(random_input_fn, max_steps=4)
    assert names_in("run") == ["checkpoint-00000003"] and len(metrics_of("run")) == 3


def test_a_checkpoint_of_a_later_release_asks_for_an_upgrade(one_device):
    one_device.copy("run")
    marker = Path("run/checkpoint-00000003/checkpoint.json")
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"version": 4}))
    with pytest.raises(InputError, match=r"format version 4.*Upgrade"):
        Estimator.load("run")


def test_the_last_few_and_the_best_are_kept(monkeypatch):
    losses = iter([5, 1, 4, 3, 3, 2])
    monkeypatch.setattr("gpt_mesh.evaluating.held_out_loss", lambda *_: {"loss": next(losses)})
    config = small(
        datasets="python-docs", train_steps=6, steps_per_checkpoint=1, keep_checkpoints=2, model_path="run"
    )
    Estimator(config).train()
    assert names_in("run") == ["checkpoint-00000002", "checkpoint-00000005", "checkpoint-00000006"]


def test_a_save_in_the_background_holds_its_own_step_though_training_has_gone_on(one_device, monkeypatch):
    expected, write, gone_on = (
        weights_of(one_device.run({"train_steps": 2})),
        writing._write,
        threading.Event(),
    )

    class Release(Hook):
        def after_step(self, metrics):
            if metrics["step"] == 3:
                gone_on.set()

    def late(*arguments):
        assert gone_on.wait(60), "training waited for the save"
        write(*arguments)

    monkeypatch.setattr(writing, "_write", late)
    Estimator(small(steps_per_checkpoint=2, model_path="run")).train(random_input_fn, hooks=[Release()])
    np.testing.assert_equal(Estimator.load("run/checkpoint-00000002").weights(), expected)


def test_without_memory_for_a_snapshot_training_waits_for_the_tensors(one_device, monkeypatch):
    expected, write, threads = one_device.run(), writing._write, []
    monkeypatch.setattr("gpt_mesh.host.runtime.host_memory", lambda: 1)
    monkeypatch.setattr(
        writing,
        "_write",
        lambda x, prefix: threads.extend([threading.current_thread()] * len(x)) or write(x, prefix),
    )
    assert_same_bits(Estimator.load(trained(check_memory=False).config.model_path), expected)
    assert threads == [threading.current_thread()]


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_verifying_finds_a_flipped_bit_anywhere_in_the_data(one_device, share):
    one_device.copy("run")
    checkpoint, path = (
        native.Checkpoint.open("run/checkpoint-00000003"),
        next(Path("run").glob("*/tensors.data-*")),
    )
    checkpoint.verify()
    content = bytearray(path.read_bytes())
    content[int(share * (len(content) - 1))] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedError, match="Checksum does not match"):
        checkpoint.verify()
