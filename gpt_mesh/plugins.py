"""A user's own objectives, rewards and branches. Only a command line or a program names code, never a stored file."""

import contextlib
import os
import re
import runpy
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gpt_mesh.config import Config, ModelSettings
from gpt_mesh.config.declare import list_of, one_of
from gpt_mesh.config.model import BRANCHES
from gpt_mesh.config.objective import OBJECTIVES, PROMPTS, Declaration
from gpt_mesh.config.post_training import REWARDS
from gpt_mesh.errors import InputError, suggest

F = TypeVar("F", bound=Callable[..., Any])

_BUILT_IN = {"objective": OBJECTIVES, "reward": REWARDS, "branches": (*BRANCHES, "macaron")}
# The names that a run's own columns and metrics have.
_TAKEN = re.compile(
    r"ids|targets|(given_|row_)?weights|firsts|shared|starts|origins|prefixes|positions|sequence_ids|rng_key|scalars"
    r"|step|loss|grad_norm|lr|tokens.*|data_wait_seconds|mfu|eval_.*|task|protocol|perplexity|bits_per_byte|sources"
)


@dataclass(frozen=True)
class Plugin:
    name: str
    function: Callable[..., Any]
    file: str
    declared: Declaration = Declaration()

    def fault(self, problem: str) -> InputError:
        return InputError(f"{self.file}: {self.name} {problem}.")

    def blamed(self) -> contextlib.AbstractContextManager:
        return _blamed(self.file)


_registered: dict[tuple[str, str], Plugin] = {}  # By the config's key, and its name there.


def register_objective(
    name: str,
    *,
    token_columns: Sequence[str] = (),
    row_columns: Sequence[str] = (),
    normalizer: str = "tokens",
    metrics: Sequence[str] = (),
) -> Callable[[F], F]:
    """Decorates `function(logprobs, batch)`, which `objective=NAME` then trains by. See docs/python.md."""
    given = {"token_columns": token_columns, "row_columns": row_columns, "metrics": metrics}
    names: dict[str, Any] = {key: list_of(str)(key, value) for key, value in given.items()}
    for taken in filter(_TAKEN.fullmatch, sum(names.values(), ())):
        raise InputError(f'register_objective: a run uses the name "{taken}" itself. Choose another.')
    normalizer = one_of("normalizer", normalizer, ("tokens", "rows"))
    return _registering("objective", name, Declaration(normalizer=normalizer, **names))


def register_reward(name: str) -> Callable[[F], F]:
    """Decorates `function(prompts, completions, **columns)`, which `reward` can then name. See docs/rewards.md."""
    return _registering("reward", name, Declaration())


def register_branch(name: str) -> Callable[[F], F]:
    """Decorates `function(layer, x)`, which `branches` can then name. See docs/python.md."""
    return _registering("branches", name, Declaration())


def _registering(key: str, name: Any, declared: Declaration) -> Callable[[F], F]:
    if not (isinstance(name, str) and re.fullmatch(r"[a-z]\w*(?<!_norm)(?<!_gain)", name, re.ASCII)):
        raise InputError(
            f'{key}: cannot be registered as {name!r:.40}. Give a lower-case word, such as "mine".'
        )
    if name in _BUILT_IN[key]:
        raise InputError(f'{key}: "{name}" is built in. Register yours under another name.')

    def register(function: F) -> F:
        caller = traceback.extract_stack(limit=2)[0].filename
        _registered[key, name] = Plugin(name, function, caller, declared)
        return function

    return register


def load(paths: Sequence[str]) -> None:
    """Runs the files that `--plugin` names."""
    found: dict[tuple[str, str], Plugin] = {}
    for path in dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths):
        if not os.path.isfile(path):
            raise InputError(f"--plugin: {path} is no file. Give a Python file.")
        before = dict(_registered)
        with _blamed(path):
            runpy.run_path(path, run_name="gpt_mesh_plugin")
        if not (own := {key: one for key, one in _registered.items() if one is not before.get(key)}):
            raise InputError(
                f"{path}: registers nothing. Use gpt_mesh.register_objective, register_reward or register_branch."
            )
        for key in own.keys() & found.keys():
            raise own[key].fault(f"is registered by {found[key].file} too. Rename one")
        found |= own


def find(key: str, name: str, recorded: Mapping[str, str] | None = None) -> Plugin:
    """`recorded` is what a checkpoint says of its plug-ins' files."""
    if plugin := _registered.get((key, name)):
        return plugin
    if file := (recorded or {}).get(f"{key}.{name}"):
        raise InputError(
            f'{key}: "{name}" came from the plug-in {file!r:.80}. If you trust that file, name it with --plugin, '
            "or in Python import it first."
        )
    known = [*_BUILT_IN[key], *(other for kind, other in _registered if kind == key)]
    raise InputError(
        f'{key}: nothing is named "{name}". {suggest(name, known)} For your own, add --plugin FILE.py.'
    )


def needed_by(model: ModelSettings) -> list[tuple[str, str]]:
    named = [("objective", model.objective_name), *(("branches", name) for name in model.branches or ())]
    named += [("reward", name) for name, _ in model.rewards if model.declaration.records == PROMPTS]
    return [(key, name) for key, name in named if name not in _BUILT_IN[key]]


def require(model: ModelSettings, key: str, recorded: Mapping[str, str]) -> None:
    for kind, name in needed_by(model):
        if kind == key or (kind, key) == ("reward", "objective"):
            find(kind, name, recorded)


def files_of(model: ModelSettings) -> dict[str, str]:
    """What a checkpoint records of them."""
    return {f"{key}.{name}": os.path.basename(find(key, name).file) for key, name in needed_by(model)}


def declaration_of(model: ModelSettings) -> Declaration:
    plugin = _registered.get(("objective", model.objective_name))
    return plugin.declared if plugin else model.declaration


def with_packing(config: Config) -> Config:
    """Where each row counts alike, a row is one example."""
    if declaration_of(config.model).normalizer == "tokens":
        return config
    if config.data.pack_examples:
        raise InputError(f"pack_examples: the objective {config.objective} counts rows. Drop the key.")
    return config.with_defaults(pack_examples=False)


@contextlib.contextmanager
def _blamed(file: str) -> Iterator[None]:
    """An error in a user's code names its line there."""
    try:
        yield
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        if str(error).startswith(file):
            raise
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{file}{f', line {lines[-1]}' if lines else ''}: {kind}{error}") from error
