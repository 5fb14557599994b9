"""What programs may rely on. A release may add to these lists, and never take away."""

import importlib
import inspect
import json
import re

import pytest
from support import ROOT, command, metrics_of, text_config_file

import gpt_mesh
from gpt_mesh import Config, Estimator, Hook

RELEASED = json.loads((ROOT / "tests/released/interface.json").read_text())
for path in sorted((ROOT / "tests/released").glob("interface-*.json")):  # What later releases added.
    for part, added in json.loads(path.read_text()).items():
        RELEASED[part] = added | RELEASED.get(part, {})


def test_names_and_arguments():
    assert set(gpt_mesh.__all__) >= set(RELEASED["names"])
    for name, arguments in [*RELEASED["arguments"].items(), *RELEASED["keywords"].items()]:
        owner, method = name.split(".")
        function = getattr({"Config": Config, "Estimator": Estimator, "Hook": Hook}[owner], method)
        assert [p for p in inspect.signature(function).parameters if p in arguments] == arguments


def test_names_that_need_an_extra():
    (found,) = {getattr(importlib.import_module(path), name) for path, name in RELEASED["imports"].items()}
    assert list(inspect.signature(found).parameters) == ["estimator"]


def test_config_keys_and_their_defaults():
    config = Config({})
    assert {key: config[key] for key in RELEASED["defaults"]} == RELEASED["defaults"]


def test_a_hooks_defaults():
    assert {name: getattr(Hook, name) for name in RELEASED["hook"]} == RELEASED["hook"]


def test_shipped_configs():
    assert [Config.load(name).name for name in RELEASED["configs"]] == RELEASED["configs"]
    assert {name: Config.load(name).architecture for name in RELEASED["more_configs"]} == RELEASED[
        "more_configs"
    ]


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_flags(capsys, name):
    assert set(re.findall(r"--[a-z][\w-]*", command(capsys, name, "--help")[1])) >= set(
        RELEASED["flags"][name]
    )


def test_output_fields(capsys):
    assert command(capsys, "train", text_config_file("run"))[0] == 0
    assert metrics_of("run")[-1].keys() >= set(RELEASED["metrics"])
    for line, fields in RELEASED["fields"].items():
        quick = ["--no-measure"] * line.startswith("plan")
        assert json.loads(command(capsys, *line.split(), *quick, "--json")[1]).keys() >= set(fields)
