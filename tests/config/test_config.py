import json
import pickle
from pathlib import Path

import pytest

from gpt_mesh import Config, InputError
from gpt_mesh.config import shipped_folder
from gpt_mesh.config.reading import parse_overrides


def test_overrides_are_json_where_they_parse_and_dots_reach_inside():
    overrides = parse_overrides(
        ["lr=1e-2", "train_steps=1e3", "layout=batch:x", "bias=true", "moe_params.moe_num_experts=4"]
    )
    config = Config.load("tiny", **overrides)
    assert (config.lr, config["train_steps"], config.layout, config.bias) == (0.01, 1000, "batch:x", True)
    assert config.moe_params.moe_num_experts == 4


def test_a_local_config_wins_over_the_shipped_one_and_means_gpt_neo():
    Path("configs").mkdir()
    Path("configs/gpt2_small.json").write_text('{"n_head": 6}')
    config = Config.load("gpt2_small")
    assert (config.n_head, config.architecture, config.opt_name, config.precision) == (
        6,
        "gpt_neo",
        "adam",
        "float32",
    )
    assert config.model_path == str(Path("runs/gpt2_small"))


def test_either_way_of_giving_the_batch_overrides_the_other():
    assert Config.load("gpt2_small").train_batch_size == 512
    assert Config.load("gpt2_small", train_batch_size=4).train_batch_size == 4
    assert Config.load("tiny", train_batch_tokens=640).train_batch_size == 10


def test_a_config_is_frozen_and_survives_another_process():
    config = Config.load("tiny")
    with pytest.raises(AttributeError):
        config.lr = 1
    assert pickle.loads(pickle.dumps(config)) == config != config.replace(lr=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_config_reads_the_same_however_it_was_saved(encoding):
    Path("mine.json").write_bytes('{\r\n"model_path": "café"\r\n}\r\n'.encode(encoding))
    assert Config.load("mine.json").model_path == "café"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_layers": 2}, 'No config key is named "n_layers". Did you mean "n_layer"?'),
        ({"n_layer": "two"}, 'n_layer: must be a whole number, not "two"'),
        ({"n_layer": True}, "n_layer: must be a whole number"),
        ({"lr": float("nan")}, "lr: must be a number"),
        ({"res_dropout": 1}, "res_dropout: must be below 1"),
        ({"opt_name": "adamww"}, 'Did you mean "adamw"'),
        ({"n_head": 5}, "n_head: 5 does not divide n_embd 128"),
        ({"train_batch_tokens": 100}, "not a multiple of n_ctx 64. Use 128"),
        ({"layout": "head:x"}, 'layout: no dimension is named "head". Did you mean "heads"?'),
        (
            {"layout": "heads:x,embd:x"},
            '"heads" and "embd" are both split over "x", but both are dimensions of the attention weights',
        ),
        ({"layout": "batch:z", "mesh_shape": "x:2"}, 'has no axis "z"'),
        ({"mesh_shape": "x=2"}, 'mesh_shape: cannot read "x=2"'),
        ({"n_head": 6, "n_embd": 96, "layout": "heads:x", "mesh_shape": "x:4"}, "would work: 1, 2, 3, 6."),
    ],
)
def test_a_bad_setting_names_its_key_and_the_fix(overrides, message):
    with pytest.raises(InputError) as error:
        Config.load("tiny", **overrides)
    assert message in str(error.value)


def test_a_key_with_two_values_is_not_silently_one_of_them():
    Path("mine.json").write_text('{"lr": 1, "lr": 2}')
    with pytest.raises(InputError, match=r'mine\.json: "lr" is given twice'):
        Config.load("mine.json")


# The sizes in the names of OpenAI's releases and in table 2.1 of the GPT-3 paper.
SIZES = {
    "gpt2_small": 124e6,
    "gpt2_medium": 355e6,
    "gpt2_large": 774e6,
    "gpt2_XL": 1558e6,
    "gpt3_small": 125e6,
    "gpt3_medium": 356e6,
    "gpt3_large": 760e6,
    "gpt3_XL": 1.32e9,
    "gpt3_2-7B": 2.65e9,
    "gpt3_6-7B": 6.66e9,
    "gpt3_13B": 12.85e9,
    "gpt2_small_fineweb": 124e6,
    "gpt2_small_openwebtext": 124e6,
}


@pytest.mark.parametrize("name", SIZES)
def test_shipped_models_have_their_published_sizes(name):
    from math import prod

    from gpt_mesh.model import parameters_of

    count = sum(prod(parameter.shape) for parameter in parameters_of(Config.load(name).model).values())
    assert count == pytest.approx(SIZES[name], rel=0.005)
    assert json.loads((shipped_folder() / f"{name}.json").read_text())["precision"] == "auto"
