"""The whole config: flat keys outside, small typed groups inside."""

import copy
import dataclasses
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpt_mesh.config import legacy, limits, shipped, size
from gpt_mesh.config.architectures import ARCHITECTURES
from gpt_mesh.config.declare import check_texts, checked
from gpt_mesh.config.layout import Layout, find_misfit, fixed_sizes, parse_mesh_shape, parse_rules
from gpt_mesh.config.mesh import MeshSettings
from gpt_mesh.config.model import ModelSettings, is_pattern
from gpt_mesh.config.objective import idle_keys, replaced_by
from gpt_mesh.config.optimizer import OptimizerSettings
from gpt_mesh.config.predicting import PredictSettings
from gpt_mesh.config.reading import find_config, read_json_object, unknown_key
from gpt_mesh.config.run import BATCHES, LENGTHS, DataSettings, RunSettings
from gpt_mesh.config.tuning import TuningSettings
from gpt_mesh.config.watching import WatchSettings
from gpt_mesh.console import note
from gpt_mesh.errors import InputError

GROUPS: dict[str, Any] = {
    "model": ModelSettings,
    "tuning": TuningSettings,
    "optimizer": OptimizerSettings,
    "data": DataSettings,
    "run": RunSettings,
    "mesh": MeshSettings,
    "watching": WatchSettings,
    "predicting": PredictSettings,
}
FIELDS = {field.name: field for group in GROUPS.values() for field in dataclasses.fields(group)}
_GROUP_OF = {field.name: name for name, group in GROUPS.items() for field in dataclasses.fields(group)}


class Config(Mapping[str, Any]):
    """Checked, frozen settings. Read one as `config.n_ctx` or `config["n_ctx"]`."""

    name: str
    shipped: str | None  # The name under which it was loaded, if it is one of ours.
    given: dict[str, Any]
    # What stands in for keys that are not given: fitted to the data, or kept from a stored run.
    defaults: dict[str, Any]
    # Where keys came from, which decides what `init_from` may replace.
    typed: frozenset[str]  # The overrides of `load`, as on a command line.
    # Those, the overrides of `replace`, and all keys that came along with `init_from`.
    chosen: frozenset[str]
    # The shape of the model that `reference` or `teacher` names, once it has been opened for a plan.
    companion: ModelSettings | None = None
    model: ModelSettings
    tuning: TuningSettings
    optimizer: OptimizerSettings
    data: DataSettings
    run: RunSettings
    mesh: MeshSettings
    watching: WatchSettings
    predicting: PredictSettings

    def __init__(
        self, values: Mapping[str, Any], name: str = "model", defaults: Mapping[str, Any] | None = None
    ) -> None:
        given = _plain(legacy.translate(values))
        for key in given:
            if key not in FIELDS:
                raise unknown_key(key, FIELDS)
        # As in gpt-neo, null leaves a key at its default, unless it has a meaning of its own.
        given = {
            key: value
            for key, value in given.items()
            if value is not None or type(None) in typing.get_args(FIELDS[key].type)
        }
        for key, value in given.items():
            check_texts(key, value)
        idle = idle_keys(given)
        typed = {key: checked(FIELDS[key], value) for key, value in given.items() if key not in idle}
        defaults = _not_replaced(defaults or {}, given)
        typed = {key: checked(FIELDS[key], value) for key, value in defaults.items()} | typed
        usual = _plain(ARCHITECTURES[typed.get("architecture", "gpt_neo")])
        typed = {key: checked(FIELDS[key], value) for key, value in usual.items()} | typed
        n_layer = typed.get("n_layer", ModelSettings.n_layer)
        if typed.get("moe_layers") == "all":
            typed["moe_layers"] = tuple(range(n_layer))
        is_default = typed.get("attention_types") and "attention_types" not in given
        if is_default or is_pattern(given.get("attention_types"), n_layer):
            typed["attention_types"] = (typed["attention_types"] * n_layer)[:n_layer]
        if typed.get("init_from") and typed.get("n_positions"):
            typed.setdefault("n_ctx", typed["n_positions"])  # Until it is fitted.
        if typed.get("predict_steps") and "steps_per_sample" not in given:
            typed["steps_per_sample"] = typed.get("steps_per_checkpoint", RunSettings.steps_per_checkpoint)
        groups = {
            group: settings(**{key: value for key, value in typed.items() if _GROUP_OF[key] == group})
            for group, settings in GROUPS.items()
        }
        vars(self).update(groups, name=name, shipped=None, given=given, defaults=defaults)
        mark(self, typed=(), chosen=given if given.get("init_from") else ())
        self._check_across_groups()

    @classmethod
    def load(cls, config: str | os.PathLike, /, **overrides: Any) -> "Config":
        """Reads a JSON file, or a name in `./configs/` or among the shipped configs."""
        path = find_config(os.fspath(config))
        values = read_json_object(path, may_be_pipe=True)
        name, ours = os.path.splitext(os.path.basename(path))[0], shipped.name_of(path)
        defaults: dict[str, Any] = {}
        if ours == shipped.FINETUNE or (ours and overrides.get("init_from")):
            name, (values, defaults) = shipped.FINETUNE, shipped.for_tuning(values)
        elif ours:
            values, defaults = shipped.for_pretraining(values)
        try:
            config = cls(_overridden(values, overrides), name, defaults)
        except InputError as error:
            if any(key.partition(".")[0] in str(error) for key in overrides):
                raise
            raise InputError(f"{path}: {error}") from None
        vars(config).update(shipped=ours)
        if dropped := [key for key in overrides if key in legacy.DERIVED]:
            fix = " The batch is train_batch_size." * ("batch_size" in dropped)
            note(f"{', '.join(dropped)}: no effect, as in gpt-neo.{fix}")
        return mark(config, typed=overrides, chosen=config.given if values.get("init_from") else ())

    def replace(self, /, **overrides: Any) -> "Config":
        name, given, defaults = self.name, self.given, self.defaults
        if self.shipped and overrides.get("init_from") and name != shipped.FINETUNE:
            name, (given, defaults) = shipped.FINETUNE, shipped.for_tuning(given, self.chosen)
        config = self.remade(_overridden(given, overrides), defaults, name)
        return mark(config, typed=self.typed, chosen=[*self.chosen, *overrides])

    def with_defaults(self, /, **defaults: Any) -> "Config":
        """Sets those of the keys that are not given."""
        return self.remade(self.given, self.defaults | defaults)

    def with_companion(self, companion: ModelSettings) -> "Config":
        config = self.replace()
        vars(config).update(companion=companion)
        return config

    def remade(
        self, given: Mapping[str, Any], defaults: Mapping[str, Any], name: str | None = None
    ) -> "Config":
        """Other values, with the memory of where they came from."""
        config = Config(given, name or self.name, defaults)
        vars(config).update(shipped=self.shipped, companion=self.companion)
        return mark(config, self.typed, self.chosen)

    @property
    def resolved(self) -> dict[str, Any]:
        """Every key with the value in force, as JSON holds it."""
        return (
            _plain({key: getattr(getattr(self, group), key) for key, group in _GROUP_OF.items()}) | self.given
        )

    @property
    def context(self) -> int:
        """The most tokens that a sample, a benchmark or `logits` sees."""
        return self.run.predict_n_ctx or self.model.n_ctx

    @property
    def batch_size(self) -> int:
        """Sequences in a step, however the batch was given."""
        tokens = self.run.train_batch_tokens
        return tokens // self.model.n_ctx if tokens else self.run.train_batch_size

    @property
    def borrows_reference(self) -> bool:
        """Under LoRA, the model that a run starts from differs from it only in the adapters."""
        is_own = self.model.declaration.companion == "reference" and not self.given.get("reference")
        return is_own and bool(self.tuning.lora_rank)

    @property
    def may_share_prefixes(self) -> bool:
        """Linear attention would lose its chunks, and positions that run on across documents their origin."""
        runs_on = self.data.mask_documents and not self.data.restart_positions
        return self.data.share_prefixes and "linear" not in self.model.layer_kinds and not runs_on

    @property
    def rows(self) -> int:
        """The most rows in a step."""
        return self.batch_size * self.model.declaration.replies

    @property
    def model_path(self) -> str:
        return os.path.expanduser(self.run.model_path or os.path.join("runs", self.name))

    def __getitem__(self, key: str) -> Any:
        derived = {"train_batch_size": self.batch_size, "model_path": self.model_path}
        derived["objective"] = self.model.objective_name
        return derived[key] if key in derived else getattr(getattr(self, _GROUP_OF[key]), key)

    def __getattr__(self, key: str) -> Any:
        if key not in FIELDS:
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        raise AttributeError(f"A Config is frozen; use config.replace({key}=...).")

    def __iter__(self) -> Iterator[str]:
        return iter(FIELDS)

    def __len__(self) -> int:
        return len(FIELDS)

    def __repr__(self) -> str:
        return f"Config({self.given!r}, name={self.name!r})"

    def _check_across_groups(self) -> None:
        if "train_batch_size" in self.given and self.run.train_batch_tokens:
            raise InputError("train_batch_size and train_batch_tokens both set the batch. Keep one.")
        if len(lengths := [key for key in LENGTHS if self.given.get(key) is not None]) > 1:
            raise InputError(f"{lengths[0]} and {lengths[1]} both set the run's length. Keep one.")
        if self.given.get("restart_positions") and not self.data.mask_documents:
            raise InputError(
                "restart_positions: acts only with mask_documents=true. Set that, or drop the key."
            )
        if self.run.init_from:
            return  # The model's shape is not known until that one is opened.
        self.check_sizes()

    def check_context(self) -> None:
        if min(self.context, self.model.positions) > self.model.longest_text:
            raise InputError(
                f"predict_n_ctx: past {self.model.longest_text} tokens, longrope needs its frequencies for long "
                "texts, which n_ctx chooses. Raise n_ctx too."
            )

    def check_sizes(self) -> None:
        """Checks that the batch and the mesh fit the model's shape."""
        self.model.check_combinations()
        if (self.run.predict_n_ctx or 0) > self.model.positions:
            raise InputError(
                f"predict_n_ctx: is longer than the model's {self.model.positions} positions. Lower it."
            )
        self.check_context()
        if self.run.eval_tasks:
            self.model.require_causal("eval_tasks", "Set eval_tasks=null.")
        if self.mesh.check_memory:
            size.check_limit(self.model)
        tokens, n_ctx = self.run.train_batch_tokens, self.model.n_ctx
        if tokens and tokens % n_ctx:
            nearest = max(1, round(tokens / n_ctx)) * n_ctx
            raise InputError(
                f"train_batch_tokens: {tokens} is not a multiple of n_ctx {n_ctx}. Use {nearest}."
            )
        eval_rows = "eval_batch_size" in self.given and self.run.eval_batch_size
        for key, rows in ("train_batch_size", self.rows), ("eval_batch_size", eval_rows):
            if rows and rows * n_ctx > limits.BATCH_TOKENS:
                raise InputError(
                    f"{key}: {rows:,} sequences of n_ctx {n_ctx:,} are over the limit of "
                    f"{limits.BATCH_TOKENS:,} tokens in a batch. Lower one of them."
                )
        axes, rules = parse_mesh_shape(self.mesh.mesh_shape), parse_rules(self.mesh.layout)
        if axes and rules and (misfit := find_misfit(Layout(axes, rules), fixed_sizes(self.model))):
            raise InputError(misfit)


def mark(config: Config, typed: Iterable[str], chosen: Iterable[str]) -> Config:
    """Sets `typed` and `chosen` of a config that was just made. Keys may be spelled as overrides are."""

    def keys(paths: Iterable[str]) -> frozenset[str]:
        named = (legacy.RENAMED.get(path, path).partition(".")[0] for path in paths)
        return frozenset(key for key in named if key in config.given)

    vars(config).update(typed=keys(typed), chosen=keys(typed) | keys(chosen))
    return config


def _not_replaced(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """One way of giving the batch or the length replaces the others."""
    rivals = [
        key for keys in (BATCHES, LENGTHS) if any(given.get(one) is not None for one in keys) for key in keys
    ]
    return {key: value for key, value in defaults.items() if key not in given and key not in rivals}


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy made of JSON's types, so that a checkpoint can store it."""
    if depth > limits.JSON_DEPTH:
        raise InputError(f"The config is nested more than {limits.JSON_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return _plain(vars(value), depth)
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = _plain(legacy.translate(values))
    # Either way of giving the batch replaces the other.
    for key, other in ("train_batch_size", "train_batch_tokens"), ("train_batch_tokens", "train_batch_size"):
        if overrides.get(key) is not None:
            merged.pop(other, None)
    if any(overrides.get(key) is not None for key in LENGTHS):
        merged = {key: value for key, value in merged.items() if key not in LENGTHS}
    for key in replaced_by(overrides, merged):
        merged.pop(key, None)
    for path, value in overrides.items():
        *parents, key = path.split(".")
        target = merged
        for parent in parents:
            if target.get(parent) is None:
                target[parent] = {}
            target = target[parent]
            if not isinstance(target, dict):
                raise InputError(
                    f'{path}: "{parent}" has no keys inside it. Set it whole, as {parent}=VALUE.'
                )
        target[key] = copy.deepcopy(value)
    return merged
