"""What a config means once a stored model is in play: fine-tuning from it, or resuming it."""

import dataclasses
import os
from typing import Any

from gpt_mesh.checkpoint import upgrade
from gpt_mesh.checkpoint.native import Checkpoint
from gpt_mesh.checkpoint.origins import data_of
from gpt_mesh.checkpoint.source import Source
from gpt_mesh.config import Config, ModelSettings, OptimizerSettings
from gpt_mesh.config.architectures import ARCHITECTURES
from gpt_mesh.config.config import FIELDS, GROUPS, mark
from gpt_mesh.config.declare import checked, show
from gpt_mesh.config.model import BRANCHES
from gpt_mesh.config.objective import MASKED_MODEL
from gpt_mesh.config.rotary import ORIGINAL, parse_scaling
from gpt_mesh.config.run import BATCHES, DATA, LENGTHS
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import load_tokenizer

_STRUCTURAL = [key for key, field in FIELDS.items() if field.metadata["structural"]]
# No weight of a rotary model depends on these, so they may change to give it a longer context.
_ROTARY = ("rotary_base", "local_rotary_base", "rotary_scaling")
# A stored run says what its machine was, not what this one is.
_PLACEMENT = ("device", "device_count", "tpu", "mesh_shape", "layout", "shard_state")
# What `finetune` chooses. A run from `init_from` keeps these unless they are given anew.
_RECIPE = {
    *(field.name for field in dataclasses.fields(OptimizerSettings)),
    *(*BATCHES, *LENGTHS, "eval_batch_size", "eval_steps", "steps_per_checkpoint", "steps_per_eval"),
} - {"log_grads"}
# The keys that change what a step computes. The data is compared by its fingerprint.
_NUMERIC = {
    field.name
    for name, group in GROUPS.items()
    if name not in ("run", "mesh", "watching", "predicting")
    for field in dataclasses.fields(group)
} - {*DATA, "tokenizer", "log_grads"} | {"seed", "train_batch_size", "precision"}


def stored_config(source: Source, overrides: dict[str, Any]) -> Config:
    """The config of a model that is opened by its path."""
    values = _anywhere(source.settings) | data_of(source)
    stored = Config(values, source.name, _anywhere(upgrade.defaults_of(source)))
    if "n_ctx" in overrides:
        stored = stored.with_defaults(predict_n_ctx=None)
    context = {key: overrides[key] for key in ("n_ctx", "n_positions") if overrides.get(key) is not None}
    positions = _positions(stored.model, context)
    config = mark(stored.replace(**{"n_positions": positions} | overrides), typed=overrides, chosen=())
    if changes := _rotary_changes(stored.model, {key: config.given[key] for key in config.typed}):
        config = config.replace(**changes)
    for key, (here, there) in _differences(config, stored).items():
        if key not in changes:
            raise _fixed(source, key, here, there)
    config.model.check_combinations()
    config.check_context()
    return config


def _anywhere(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _PLACEMENT}


def as_stored(source: Source) -> Config:
    return Config(source.settings, source.name, upgrade.defaults_of(source))


def with_shape_of(config: Config, source: Source, n_vocab: int | None = None) -> Config:
    """For `init_from`: the stored model's shape replaces the config's, but never a key that was typed.

    A new run gives the `n_vocab` that its tokenizer needs.
    Sizes are left unchecked, since a new run has yet to fit its `n_ctx`.
    """
    resumes = n_vocab is None
    stored = dataclasses.replace(source.config.model, n_vocab=n_vocab or source.config.model.n_vocab)
    wanted = {key: config.given[key] for key in (config.typed if resumes else config.chosen)}
    changes = _rotary_changes(stored, wanted)
    changes |= {key: config.given[key] for key in MASKED_MODEL if key in config.given}
    if not resumes and {*(stored.branches or BRANCHES)} < {*(config.model.branches or ())}:
        if config.tuning.lora_rank:
            raise InputError("branches: under lora_rank a new branch would never train. Use freeze instead.")
        changes["branches"] = config.given["branches"]
    shape = stored.structure() | changes
    replaced = [key for key in _STRUCTURAL if key not in changes and _contradicts(config, key, shape)]
    for key in filter(config.typed.__contains__, replaced):
        raise _fixed(source, key, config.given[key], shape[key])
    n_ctx = min(
        config.given.get("n_ctx", stored.n_ctx if resumes else shape["n_positions"]), shape["n_positions"]
    )
    if "n_ctx" in config.typed and n_ctx < config.model.n_ctx:
        raise InputError(
            f"n_ctx: {config.model.n_ctx} is longer than the {n_ctx} positions that {source.path} has learned. "
            "Lower it; only rotary positions can be extended."
        )
    if told := [key for key in replaced if key in config.chosen or not resumes]:
        note(f"{source.path} replaces the config's {', '.join(told)}.")
    # A config that names an architecture keeps that one's optimizer and objective.
    defaults = ARCHITECTURES[config.model.architecture] | ARCHITECTURES[stored.architecture]
    given = {key: config[key] for key in defaults if "architecture" in config.given} | config.given
    kept = {key: value for key, value in given.items() if key not in _STRUCTURAL}
    return config.remade(kept | shape | {"n_ctx": n_ctx}, config.defaults)


def resumed(config: Config, source: Source) -> Config:
    """Checks that the config describes the model in its folder, and fills in what it left to that run."""
    stored = as_stored(source)
    if config.run.init_from:
        config = with_shape_of(config, source)
    elif config.model.n_vocab is None:
        config = config.replace(n_vocab=stored.model.n_vocab)
    if config.model.n_ctx != stored.model.n_ctx:  # The run's place in its data is counted in sequences.
        raise another_run(config, f"has n_ctx {stored.model.n_ctx}, and this config {config.model.n_ctx}")
    for key, (here, there) in _differences(config, stored).items():
        raise another_run(
            config, f"holds another model: its {key} is {show(there)}, and this config's {show(here)}"
        )
    config = config.remade(config.given, _kept(config, stored))
    config.check_sizes()
    return config


def _kept(config: Config, stored: Config) -> dict[str, Any]:
    """A run keeps its own defaults, and its own values of the keys that would else be chosen for it again."""
    chosen = {*config.defaults, *(_RECIPE if config.run.init_from else ())}
    chosen |= {*BATCHES} if chosen & {*BATCHES} else set()
    kept = stored.defaults | {key: value for key, value in stored.given.items() if key in chosen}
    return {key: value for key, value in _anywhere(kept).items() if key not in _STRUCTURAL}


def another_run(config: Config, problem: str) -> InputError:
    return InputError(
        f"{config.model_path}: {problem}. To start a new run, set model_path to a new folder; "
        f"to start it from these weights, add init_from={config.model_path}."
    )


def changed_settings(config: Config, source: Source, only_numeric: bool = False) -> list[str]:
    stored = as_stored(source)
    keys = [key for key in FIELDS if key not in (*_STRUCTURAL, "model_path") and config[key] != stored[key]]
    if any(one[key] for one in (config, stored) for key in LENGTHS[1:]):
        keys = [key for key in keys if key != "train_steps"]  # Its default is not in force.
    keys = [key for key in keys if key in _NUMERIC or not only_numeric]
    return [f"{key} {show(stored[key])} -> {show(config[key])}" for key in keys]


def check_origins(config: Config, source: Source) -> None:
    """Refuses to resume with another value of a key that acts only when a run starts."""
    if not isinstance(source, Checkpoint):
        return
    spec, origin = config.data.tokenizer, config.run.init_from
    is_new = (
        spec not in (None, source.settings.get("tokenizer")) and "tokenizer.json" in source.manifest["files"]
    )
    if spec and is_new and load_tokenizer(spec).fingerprint != load_tokenizer(source.path).fingerprint:
        raise InputError(
            f"tokenizer: {config.model_path} holds a run with another tokenizer than {spec}, and its weights "
            "fix that. Drop the key, or set model_path to a new folder."
        )
    if origin and "init_from" in config.typed and not _started_from(source, origin):
        raise InputError(
            f"init_from: {config.model_path} holds a run that did not start from {origin}. To go on with that "
            "run, drop the key; to start a new one, set model_path to a new folder."
        )


def _started_from(checkpoint: Checkpoint, origin: str) -> bool:
    """A run's folder stands for any checkpoint in it, and a path may be relative to the earlier working folder."""

    def place(folder: str, path: str) -> str:
        return os.path.join(os.path.realpath(os.path.join(folder, os.path.expanduser(path))), "")

    stored, here = checkpoint.settings.get("init_from"), place("", origin)
    places = [place(folder, stored) for folder in ("", checkpoint.manifest["working_folder"]) if stored]
    return any(here.startswith(there) or there.startswith(here) for there in places)


def _positions(stored: ModelSettings, wanted: dict[str, Any]) -> int:
    """The longest context. A rotary model's grows to the `n_ctx` that is wanted."""
    if not stored.rotary_emb or stored.axial_pos_emb:
        return stored.positions
    n_ctx, n_positions = (checked(FIELDS[key], wanted.get(key) or 1) for key in ("n_ctx", "n_positions"))
    return n_positions if wanted.get("n_positions") else max(stored.positions, n_ctx)


def _rotary_changes(stored: ModelSettings, wanted: dict[str, Any]) -> dict[str, Any]:
    """The structural keys that a rotary model takes from `wanted`."""
    if not stored.rotary_emb:
        return {}
    own = stored.structure()["rotary_scaling"]
    changes = {key: wanted[key] for key in _ROTARY if key in wanted}
    if (positions := _positions(stored, wanted)) != stored.positions:
        changes = {"n_positions": positions, "rotary_scaling": own} | changes
    # The original context stays the one that the weights were first trained with.
    if scaling := changes.get("rotary_scaling"):
        original = (own or {}).get(ORIGINAL, stored.positions)
        changes["rotary_scaling"] = parse_scaling("rotary_scaling", scaling).spelled_out(original)
    return changes


def _contradicts(config: Config, key: str, shape: dict[str, Any]) -> bool:
    """Whether the config's value of this key would make `shape` another model."""
    value = config.given.get(key, shape[key])
    if value == shape[key] or (value is None and key in ("n_vocab", "n_positions")):
        return False
    if key == "rotary_scaling" and value and shape[key]:
        return parse_scaling(key, value).spelled_out(shape[key].get(ORIGINAL)) != shape[key]
    try:
        return Config(shape | {"n_ctx": 1, key: value}).model.structure()[key] != shape[key]
    except InputError:
        return True


def _fixed(source: Source, key: str, here: Any, there: Any) -> InputError:
    return InputError(
        f"{key}: is {show(there)} in {source.path}, and its weights fix that. Drop {key}={show(here)}."
    )


def _differences(config: Config, stored: Config) -> dict[str, tuple[Any, Any]]:
    here, there = config.model.structure(), stored.model.structure()
    return {key: (here[key], there[key]) for key in here if here[key] != there[key]}
