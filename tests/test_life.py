"""A run's life: a drawn run, and then a drawn sequence of things that people do to it.

After each, either the command refused and touched nothing, or every complete checkpoint loads and every export
gives the run's logits. Only the documented interface is used.

A new kind of run is a row in one of the tables below. A new action is a rule of `Life`. GPT_MESH_LIVES=40 draws more.
"""

import contextlib
import hashlib
import io
import itertools
import json
import os
import re
import runpy
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import hypothesis
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import register_plugins

from gpt_mesh import Config, Estimator, Hook, InputError, register_reward

COMMON = {
    "n_ctx": 32,
    "train_batch_size": 4,
    "lr": 0.03,
    "eval_steps": 1,
    "steps_per_checkpoint": 2,
    "keep_checkpoints": 2,
}
SHAPE = {"architecture": "llama", "n_layer": 1, "n_head": 4, "n_embd": 32, "tokenizer": "bytes"}

STARTS = {
    "pretrained": {"init_from": "base"},
    "new tokens": {"init_from": "base", "tokenizer": "more"},
    "stretched": {"init_from": "base", "rotary_scaling": {"rope_type": "linear", "factor": 4}},
    "fresh": SHAPE,
    "own branch": SHAPE | {"branches": "attention,mlp,squared"},
    "delta rule": SHAPE | {"architecture": "qwen3_5", "n_layer": 2, "attention_types": ["delta", "global"]},
    "experts": SHAPE | {"architecture": "qwen3_moe", "moe_params": {"moe_num_experts": 4, "moe_top_k": 3}},
    "finetune": {"init_from": "base", "n_ctx": None, "train_batch_size": None, "lr": None},
}
OBJECTIVES = {
    "next token": {},
    "plug-in": {"objective": "focal"},
    "entmax": {"entmax_loss": True},
    "masked": {"mlm_training": True, "mlm_mask_id": 1},
    "preference": {},
    "reward": {"reward": "sum", "rollouts": 2, "rollout_tokens": 4, "kl_weight": 0.1},
    "distill": {"teacher": "teacher"},
}
DATA = {
    "text": {"datasets": "text.txt"},
    "pairs": {"datasets": "pairs.jsonl"},
    "chats": {"datasets": "chats.jsonl", "chat_template": "chat.jinja"},
    "like pairs": {"datasets": "like.jsonl"},
    "preferences": {"datasets": "preferences.jsonl"},
}
# The data that an objective takes, where that is not all but preferences.
TAKES = {"masked": ["text"], "preference": ["preferences"], "reward": ["pairs", "chats"]}
TUNINGS = {
    "lora": {"lora_rank": 2},
    "freeze": {"freeze": "*embedding,layer_0/mlp"},
    "all": {},
    "4 bits": {"lora_rank": 2, "frozen_bits": 4},
}
PRECISIONS = {name: {"precision": name} for name in ("float32", "bfloat16", "float16")}
MESHES = {
    "one": {"device_count": 1, "mesh_shape": "x:1", "layout": "batch:x", "shard_state": "none"},
    "rows": {"device_count": 2, "mesh_shape": "x:2", "layout": "batch:x", "shard_state": "all"},
    "tensors": {"device_count": 2, "mesh_shape": "x:2", "layout": "heads:x,vocab:x", "shard_state": "none"},
}
DEVICES = {name: {"device": name} for name in ("cpu", "xla-cpu")}
CHANGES = (
    PRECISIONS
    | MESHES
    | DEVICES
    | {"lr": {"lr": 0.02}, "batch": {"train_batch_size": 2}, "seed": {"seed": 5}}
)
FIXED = {"rank": {"lora_rank": 3}, "context": {"n_ctx": 16}, "optimizer": {"opt_name": "adafactor"}}

LINES = {
    "text.txt": lambda n: f"{n} <a> and {n} make {2 * n} <b>.",
    "pairs.jsonl": lambda n: json.dumps({"prompt": f"{n}+{n}<a>", "completion": f"{2 * n}<b>"}),
    "like.jsonl": lambda n: json.dumps({"prompt": f"Say twice {n}", "completion": f"{2 * n}"}),
    "preferences.jsonl": lambda n: json.dumps(
        {"prompt": f"{n}+{n}<a>", "chosen": f"{2 * n}", "rejected": "<b>"}
    ),
    "chats.jsonl": lambda n: json.dumps(
        {"messages": [{"role": "user", "content": f"{n}+{n}"}, {"role": "assistant", "content": f"{2 * n}"}]}
    ),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
MARKS = {
    "hf": "config.json",
    "peft": "adapter_config.json",
    "saved_model": "saved_model.pb",
    "gguf": "model.gguf",
}
IDS = np.random.default_rng(0).integers(2, 257, (2, 16))
EXACTLY = {"precision": "float32", "frozen_bits": None}


def one_of(*tables):
    return st.sampled_from([name for table in tables for name in table])


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).digest() for path in paths}


def status_of(*arguments):
    with mock.patch("sys.argv", ["gpt-mesh", *map(str, arguments)]), pytest.raises(SystemExit) as exit_:
        runpy.run_module("gpt_mesh", run_name="__main__")
    return exit_.value.code


def assert_close(actual, expected, what):
    assert np.abs(actual - expected).max() < 2e-3, f"{what} is off by {np.abs(actual - expected).max():.3f}"


def write_inputs():
    """Data of each kind, a model of transformers', and its tokenizer with two more tokens."""
    for name, line in LINES.items():
        Path(name).write_text("".join(f"{line(n)}\n" for n in range(200)))
    Path("chat.jinja").write_text(TEMPLATE)
    Path("config.json").write_text("{}")
    Estimator(Config(SHAPE | {"n_ctx": 32})).export("base")
    shutil.copytree("base", "more", ignore=shutil.ignore_patterns("config.json", "*.safetensors"))
    backend = tokenizers.Tokenizer.from_file("more/tokenizer.json")
    backend.add_tokens(["<a>", "<b>"])
    backend.save("more/tokenizer.json")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    for parameter in model.parameters():  # Any precision holds these exactly.
        parameter.data = (parameter + 0.2 * torch.randn_like(parameter)).bfloat16().half().float()
    model.save_pretrained("base")
    Estimator(Config(SHAPE | {"n_ctx": 32, "n_embd": 16, "tokenizer": "more"})).export("teacher")


def logits_elsewhere(folder, base=None):
    """From whichever library's files the folder has."""
    found, ids = [], torch.tensor(IDS)
    if Path(folder, "config.json").exists():
        found.append(transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits.detach())
    elif Path(folder, "adapter_config.json").exists():
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(folder, copy, dirs_exist_ok=True)
            config = json.loads((path := Path(copy, "adapter_config.json")).read_text())
            path.write_text(json.dumps(config | ({"base_model_name_or_path": base} if base else {})))
            found.append(peft.AutoPeftModelForCausalLM.from_pretrained(copy)(ids).logits.detach())
    if Path(folder, "model.gguf").exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf")
        found.append(model(ids).logits.detach())
    if Path(folder, "saved_model.pb").exists():
        import tensorflow as tf

        model = tf.saved_model.load(folder)
        found.append(model.logits(np.int32(IDS)))
    return [logits.numpy() for logits in found]


class MoveAway(Hook):
    """Moves the checkpoint of a step out of the run's folder, once it is complete."""

    def __init__(self, folder, step):
        self._checkpoint, self._step = Path(folder, f"checkpoint-{step:08d}"), step

    def after_step(self, metrics):
        if metrics["step"] != self._step + 1:
            return
        deadline = time.monotonic() + 60
        while not (self._checkpoint / "checkpoint.json").exists() or list(self._checkpoint.glob("part-*")):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        self._checkpoint.rename(tempfile.mkdtemp(dir="."))


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = os.getcwd()
        os.chdir(shutil.copytree("inputs", tempfile.mkdtemp(dir=self.home), dirs_exist_ok=True))
        self.names = (f"runs/{n}" for n in itertools.count())
        self.keys, self.run = {}, next(self.names)
        self.logits = {}  # Of each checkpoint that has been seen, by its marker.
        self.has_damaged_index = False  # If the data were damaged too, only a backup would help.
        self.seen = []  # The contents of those that have loaded.
        self.exports = {}  # By folder: the logits that it must give, and the base that an adapter was said to need.

    def teardown(self):
        os.chdir(self.home)

    @property
    def checkpoints(self):
        return sorted(path.parent for path in Path(self.run).glob("checkpoint-????????/checkpoint.json"))

    @property
    def step(self):
        return int(self.checkpoints[-1].name[-8:]) if self.checkpoints else 0

    def logits_of(self, checkpoint):
        return self.logits[(checkpoint / "checkpoint.json").read_bytes()]

    def estimator(self, steps, **keys):
        """As `gpt-mesh train CONFIG key=value ...`."""
        keys = self.keys | {"model_path": self.run, "train_steps": self.step + steps} | keys
        return Estimator(Config.load(self.config, **{key: x for key, x in keys.items() if x is not None}))

    def train(self, steps, hooks=()):
        last = self.step + steps
        self.estimator(steps).train(hooks=hooks)
        assert self.step == last

    def is_refused(self, action):
        before = contents(".")
        try:
            action()
        except InputError:
            assert contents(".") == before, "a command was refused, and yet changed files"
            return True
        return False

    @initialize(
        start=one_of(STARTS),
        task=st.sampled_from([(x, y) for x in OBJECTIVES for y in TAKES.get(x, list(DATA)[:-1])]),
        tuning=one_of(TUNINGS, ["lora"]),
        precision=one_of(PRECISIONS),
        mesh=one_of(MESHES),
        device=one_of(DEVICES),
    )
    def begin(
        self, start, task=("next token", "text"), tuning="lora", precision="float32", mesh="one", device="cpu"
    ):
        if tuning == "4 bits" and "init_from" not in STARTS[start]:
            tuning = "lora"
        if (start, task[0]) == ("delta rule", "masked"):
            task = "next token", task[1]
        rows = (
            COMMON,
            STARTS[start],
            OBJECTIVES[task[0]],
            DATA[task[1]],
            TUNINGS[tuning],
            PRECISIONS[precision],
        )
        if "init_from" not in rows[1] and task[0] in ("preference", "reward"):
            rows += ({"reference": "base"},)
        self.config = "finetune" if start == "finetune" else "config.json"
        self.keys = {
            key: value for row in (*rows, MESHES[mesh], DEVICES[device]) for key, value in row.items()
        }
        self.train(2)

    @rule(change=st.none() | one_of(CHANGES), steps=st.integers(1, 4))
    def train_on(self, change, steps):
        self.keys |= CHANGES.get(change, {})
        self.train(steps)

    @rule(change=one_of(FIXED))
    def change_what_is_fixed(self, change):
        assert self.is_refused(lambda: self.estimator(1, **FIXED[change]).train())

    @rule()
    def move_a_checkpoint_during_training(self):
        self.train(6 - self.step % 2, [MoveAway(self.run, self.step + 2 - self.step % 2)])

    @rule()
    def go_on_in_a_new_run(self):
        shape = [*SHAPE, "rotary_scaling", "attention_types", "moe_params"]
        self.keys = {key: value for key, value in self.keys.items() if key not in shape} | {
            "init_from": self.run
        }
        self.run = next(self.names)
        self.train(2)

    @rule(how=st.sampled_from([shutil.copytree, shutil.move]))
    def relocate(self, how):
        self.run = how(self.run, next(self.names))

    @precondition(lambda self: len(self.checkpoints) > 1)
    @rule(which=st.sampled_from([0, -1]))
    def remove_a_checkpoint(self, which):
        shutil.rmtree(self.checkpoints[which])

    @precondition(lambda self: any(Path(self.run).glob("*/frozen.index")) and not self.has_damaged_index)
    @rule(pattern=st.sampled_from(["frozen.data-*", "frozen.index"]))
    def damage_the_frozen_weights(self, pattern):
        self.has_damaged_index = pattern == "frozen.index"
        with next(self.checkpoints[-1].glob(pattern)).open("r+b") as file:
            two = file.read(202)[200:]
            file.seek(200)
            file.write(bytes(byte ^ 0xFF for byte in two))

    @rule()
    def edit_the_data(self):
        path = Path(self.keys["datasets"])
        path.write_text(path.read_text().partition("\n")[2] + LINES[path.name](len(path.read_text())) + "\n")

    @rule(best=st.booleans())
    def evaluate(self, best):
        before = contents(".")
        assert np.isfinite(Estimator.load(self.run, best=best).evaluate(limit=2)["loss"])
        assert contents(".") == before

    @rule(
        format=st.sampled_from(["hf", "peft", "hf", "peft", "saved_model", "gguf"]),
        folder=st.sampled_from(["a", "b"]),
    )
    def export(self, format, folder):
        with contextlib.redirect_stderr(io.StringIO()) as notes:
            if self.is_refused(lambda: Estimator.load(self.run).export(folder, format, overwrite=True)):
                assert self._may_refuse(format, folder)
                return
        stored = Estimator.load(self.run).config
        # transformers does not read these from a GGUF file.
        if format == "gguf" and (stored.rotary_scaling or stored.architecture != "llama"):
            shutil.rmtree(folder)
            self.exports.pop(folder, None)
            return
        base = None
        if (
            format == "peft"
            and not json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]
        ):
            advised = re.search(r"belong to ([^,]+),", notes.getvalue())[1]
            if not Path(advised).exists():  # Drawn from the seed, so nothing can load it.
                assert "init_from" not in self.keys
                shutil.rmtree(folder)
                self.exports.pop(folder, None)
                return
            Estimator.load(advised).export(base := tempfile.mkdtemp(dir="."))
        self.exports[folder] = self.logits_of(self.checkpoints[-1]), base

    @rule()
    def export_while_the_run_goes_on(self):
        reader, allowed = Estimator.load(self.run, **EXACTLY), [self.logits_of(self.checkpoints[-1])]
        self.train(6)
        self.every_checkpoint_loads()
        allowed.append(self.logits_of(self.checkpoints[-1]))
        if not self._may_refuse("hf", folder := tempfile.mkdtemp(dir=".")):
            reader.export(folder)
            assert any(np.allclose(*logits_elsewhere(folder), x, atol=2e-3) for x in allowed)
        assert any(np.allclose(reader.logits(IDS), x, atol=2e-3) for x in allowed)

    @precondition(lambda self: self.exports)
    @rule()
    def import_the_exports(self):
        for folder, (expected, base) in self.exports.items():
            if not (base or any(Path(folder, MARKS[x]).exists() for x in ("saved_model", "gguf"))):
                assert_close(
                    Estimator.load(folder, **EXACTLY).logits(IDS), expected, f"the import of {folder}"
                )

    @invariant()
    def every_checkpoint_loads(self):
        for checkpoint in self.checkpoints:
            if contents(checkpoint) not in self.seen:
                logits = Estimator.load(checkpoint, **EXACTLY).logits(IDS)
                first = self.logits.setdefault((checkpoint / "checkpoint.json").read_bytes(), logits)
                np.testing.assert_array_equal(logits, first)
                assert status_of("inspect", checkpoint) == 0
                self.seen.append(contents(checkpoint))

    @invariant()
    def every_export_gives_the_runs_logits(self):
        for folder, (expected, base) in self.exports.items():
            if (state := (contents(folder), expected.tobytes())) not in self.seen:
                for logits in (found := logits_elsewhere(folder, base)):
                    assert_close(logits, expected, f"the export in {folder}")
                assert found
                self.seen.append(state)

    def _may_refuse(self, format, folder):
        is_taken = folder in self.exports and not Path(folder, MARKS[format]).exists()
        if is_taken or format == "saved_model":
            return is_taken
        has_own_rotary = Estimator.load(self.run).config.rotary_scaling
        return self.keys.keys() & {"mlm_training", "branches"} or (
            format == "peft" and ("lora_rank" not in self.keys or has_own_rotary)
        )


@pytest.fixture(autouse=True)
def inputs(tmp_path_factory, monkeypatch):
    register_plugins()
    register_reward("sum")(lambda completion_ids: list(map(sum, completion_ids)))

    def asked(*arguments, **_):
        pytest.fail(f"The hub was asked for {arguments}.")

    for name in "hf_hub_download", "try_to_load_from_cache":
        monkeypatch.setattr(f"huggingface_hub.{name}", asked)
    if not (made := tmp_path_factory.getbasetemp() / "life-inputs").exists():
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("life"))
            write_inputs()
            shutil.copytree(".", made)
    shutil.copytree(made, "inputs")


def test_no_life_loses_weights():
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("GPT_MESH_LIVES", 4)),
        stateful_step_count=8,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # Shrinking would take hours.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(hypothesis.seed(0)(Life), settings=settings)


PRETRAINED = "begin", "pretrained"
LOSSES = {
    "a change of precision": [
        ("begin", "fresh", ("next token", "text"), "lora", "float16"),
        ("train_on", "float32", 2),
    ],
    "a moved checkpoint": [PRETRAINED, ("move_a_checkpoint_during_training",)],
    "damaged frozen weights": [PRETRAINED, ("damage_the_frozen_weights", "frozen.data-*")],
    "two exports in a folder": [PRETRAINED, ("export", "peft", "a"), ("export", "hf", "a")],
    "other rotary positions": [("begin", "stretched"), ("export", "peft", "a")],
    "another run's adapters": [PRETRAINED, ("go_on_in_a_new_run",), ("export", "peft", "a")],
    "GGUF over an export": [PRETRAINED, ("export", "gguf", "a"), ("export", "hf", "a")],
    **{
        name: [
            ("begin", "pretrained", (name, data)),
            ("go_on_in_a_new_run",),
            ("train_on", "rows", 2),
            ("evaluate", True),
            ("export", "peft", "a"),
        ]
        for name, data in {"preference": "preferences", "reward": "chats", "distill": "text"}.items()
    },
    "4 bits": [
        ("begin", "pretrained", ("preference", "preferences"), "4 bits", "bfloat16"),
        ("damage_the_frozen_weights", "frozen.data-*"),
        ("train_on", "tensors", 2),
        ("move_a_checkpoint_during_training",),
        ("export", "peft", "a"),
        ("go_on_in_a_new_run",),
        ("export", "hf", "b"),
    ],
    **{
        name: [
            ("begin", name, ("reward", "chats")),
            ("train_on", "tensors", 2),
            ("go_on_in_a_new_run",),
            ("export", "hf", "a"),
        ]
        for name in ("delta rule", "experts")
    },
    "shared starts": [
        ("begin", "pretrained", ("next token", "like pairs")),
        ("train_on", "tensors", 2),
        ("evaluate", True),
        ("export", "peft", "a"),
    ],
    "pruning": [PRETRAINED, ("export_while_the_run_goes_on",)],
}


@pytest.mark.long
@pytest.mark.parametrize("name", LOSSES)
def test_a_life_that_once_lost_weights(name):
    life = Life()
    for action, *arguments in LOSSES[name]:
        getattr(life, action)(*arguments)
        life.every_checkpoint_loads()
        life.every_export_gives_the_runs_logits()
