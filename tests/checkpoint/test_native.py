import errno
import itertools
import json
import os
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from support import TWO_BY_TWO, assert_same_bits, metrics_of, random_input_fn, small, trained, weights_of

from gpt_mesh import Estimator, InputError
from gpt_mesh.checkpoint import native
from gpt_mesh.checkpoint.native import bundle_index, local_bundle, writing
from gpt_mesh.checkpoint.source import DamagedError
from gpt_mesh.estimator import session_of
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
    assert session_of(Estimator(config)).inputs.step == 3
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
    monkeypatch.setattr("gpt_mesh.session.Session.evaluate", lambda *_: {"loss": next(losses)})
    config = small(
        datasets="python-docs", train_steps=6, steps_per_checkpoint=1, keep_checkpoints=2, model_path="run"
    )
    Estimator(config).train()
    assert names_in("run") == ["checkpoint-00000002", "checkpoint-00000005", "checkpoint-00000006"]


@pytest.mark.parametrize("way", ["cached", "direct", "direct refused"])
def test_a_bundle_that_we_write_ourselves_is_one_that_tensorflow_reads(monkeypatch, way):
    monkeypatch.setattr(local_bundle, "_BUFFER_BYTES", 8192)
    if way == "direct refused":
        errors, write = [OSError(errno.EINVAL, "unaligned")], local_bundle._Cached._write_some

        def refusing(self, content):
            if errors and isinstance(self, local_bundle._Direct):
                raise errors.pop()
            return write(self, content)

        monkeypatch.setattr(local_bundle._Cached, "_write_some", refusing)
    rng = np.random.default_rng(0)
    shapes = {"scalar": (), "whole": (5, 7), "long": (1_100_000,), "split/x": (9000, 3)}
    values = {name: np.asarray(rng.normal(size=shape), np.float32) for name, shape in shapes.items()}
    # The cuts lie on both sides of each size at which a number in a slice's key gets longer.
    cuts = {"long": [0, 63, 64, 8191, 8192, 2**20 - 1, 2**20, 1_100_000], "split/x": [0, 128, 9000]}
    pieces = deque()
    for name, shape in shapes.items():
        whole, edges = tuple(slice(0, size) for size in shape), cuts.get(name, [])
        for region in [(slice(*pair), *whole[1:]) for pair in itertools.pairwise(edges)] or [whole]:
            pieces.append(local_bundle.Piece(name, shape, region, tf.constant(values[name][region])))
    local_bundle.write(pieces, "./ours", is_direct=way != "cached")
    reader = tf.train.load_checkpoint("./ours")
    np.testing.assert_equal({name: reader.get_tensor(name) for name in shapes}, values)
    assert os.path.getsize("ours.data-00000-of-00001") == sum(x.nbytes for x in values.values())


def test_verifying_finds_a_flipped_bit_in_any_tensor_that_tensorflow_wrote():
    names = [
        f"{'long name ' * 30}{index}" for index in range(12000)
    ]  # Enough for several blocks in the index.
    value = tf.constant([1.0])
    tf.raw_ops.SaveV2(
        prefix="./theirs", tensor_names=names, shape_and_slices=[""] * 12000, tensors=[value] * 12000
    )
    assert os.path.getsize("theirs.index") > 1 << 18
    bundle_index.verify("theirs")
    data = Path("theirs.data-00000-of-00001")
    content = data.read_bytes()
    for at in 0, len(content) // 2, len(content) - 1:
        data.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(DamagedError, match="does not match its checksum"):
            bundle_index.verify("theirs")
    Path("theirs.index").write_bytes(Path("theirs.index").read_bytes()[-48:])
    with pytest.raises(DamagedError, match="not a tensor bundle's index"):
        bundle_index.verify("theirs")
