"""Configs past a limit are refused by name, and the largest real ones are not."""

import json
import os
from pathlib import Path

import pytest

from gpt_mesh import Config, InputError
from gpt_mesh.config import limits


@pytest.mark.parametrize(
    "values",
    [
        {"n_layer": 96, "n_embd": 12288, "n_head": 96, "n_ctx": 2048, "train_batch_size": 1600},
        {"n_layer": 126, "n_embd": 16384, "n_head": 128, "n_inner": 53248, "n_ctx": 131072},
        {"n_vocab": 262144, "n_ctx": 10 * 2**20, "train_batch_tokens": 60 * 2**20},
        {"moe_layers": [1], "moe_params": {"moe_num_experts": 2048}, "mesh_shape": "x:560,y:16"},
        {"datasets": [[f"pile/{index}.jsonl.zst", 1] for index in range(5000)]},
    ],
    ids=["GPT-3 175B", "Llama 3 405B", "long context", "experts on a pod", "many files"],
)
def test_the_largest_real_settings_are_within_the_limits(values):
    assert Config(values).given == values


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("n_layer", 4097),
        ("attention_types", [[["global"], 4097]]),
        *((key, 2**21) for key in ("n_embd", "n_head", "head_size", "predict_batch_size")),
        *((key, 2**25) for key in ("n_inner", "n_ctx", "n_positions", "n_vocab", "num_mem_kv")),
        ("axial_pos_emb", [2**25, 1]),
        ("moe_params", {"moe_num_experts": 4097}),
        ("moe_params", {"MOE_HIDDEN_SIZE": 2**25}),
        ("local_attention_radius", 2**31),
        ("train_batch_tokens", 2**31),
        ("train_batch_size", 2**21),
        ("eval_batch_size", 2**21),
        ("mesh_shape", "x:1024,y:1024,z:2"),
        ("model_path", "a" * 4097),
        ("datasets", [["a\0b", 1]]),
        ("tokenizer", "\ud800"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_setting_past_its_limit_is_named(key, value):
    Path("theirs.json").write_text(json.dumps({key: value}))
    with pytest.raises(InputError, match=f"^theirs.json: {key}.*(at most|below|over|1 to|character)"):
        Config.load("theirs.json")


def test_a_config_has_at_most_64_mib_and_64_levels():
    path = Path("theirs.json")
    path.write_text('{"dataset_configs": ' + "[" * 63 + "1" + "]" * 63 + "}")
    assert Config.load(path).given == {}
    path.write_text('{"dataset_configs": ' + "[" * 64 + "1" + "]" * 64 + "}")
    with pytest.raises(InputError, match=r"theirs\.json: is nested more than 64 levels"):
        Config.load(path)
    os.truncate(path, 2**26 + 1)
    with pytest.raises(InputError, match=r"theirs\.json: has over 64 MiB"):
        Config.load(path)


def test_a_config_may_come_through_a_pipe_but_not_an_endless_one(monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, b'{"n_layer": 3}')
    os.close(writing)
    with open(reading):
        assert Config.load(f"/dev/fd/{reading}").n_layer == 3
    monkeypatch.setattr(limits, "SETTINGS_BYTES", 1 << 20)
    with pytest.raises(InputError, match="/dev/zero: has over 1 MiB"):
        Config.load("/dev/zero")
