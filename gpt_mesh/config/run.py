"""The settings of a run: its data, its length and what it does along the way."""

import os
from dataclasses import dataclass
from typing import Any

from gpt_mesh.config import limits
from gpt_mesh.config.declare import list_of, of_kind, one_of, setting, show
from gpt_mesh.errors import InputError

BENCHMARKS = ("lambada", "hellaswag")
DATA = ("datasets", "eval_datasets")
LENGTHS = ("train_steps", "train_epochs", "train_tokens")  # The ways to say how long a run is.
BATCHES = ("train_batch_size", "train_batch_tokens")
COLUMNS = ("text", "prompt", "completion", "messages", "system", "chosen", "rejected")


def _columns(key: str, value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise InputError(f"{key}: must say which column holds what, as in {key}.prompt=question.")
    return {one_of(key, role, COLUMNS): of_kind(f"{key}.{role}", name, str) for role, name in value.items()}


def _datasets(key: str, value: Any) -> Any:
    """Freezes the value; the data readers know what its entries mean."""

    def entry(item: Any, depth: int) -> Any:
        if isinstance(item, str | os.PathLike):
            return os.fspath(item)
        if isinstance(item, list | tuple) and item and depth < 2:
            return tuple(entry(part, depth + 1) for part in item)
        if depth == 2 and (item is None or isinstance(item, int | float)):
            return item
        raise InputError(f"{key}: must be a path, a dataset id, or a list of them, not {show(value)}.")

    return entry(value, 0)


def _eval_tasks(key: str, value: Any) -> tuple[str, ...]:
    tasks: dict[str, str] = {}
    for task in list_of(str)(key, value):
        name, colon, path = task.partition(":")
        if (name := one_of(key, name, BENCHMARKS)) in tasks:
            raise InputError(f"{key}: names {name} twice. Keep one.")
        tasks[name] = name + colon + path
    return tuple(tasks.values())


@dataclass(frozen=True)
class DataSettings:
    datasets: str | tuple | None = setting(
        None, "Training data: a path, a dataset id, or a list of them with weights.", parse=_datasets
    )
    eval_datasets: str | tuple | None = setting(
        None, "Held-out data; when absent, the held-out part of `datasets`.", parse=_datasets
    )
    tokenizer: str | None = setting(
        None,
        "For data that names none, or to extend `init_from`'s: `gpt2` (when absent), `bytes`, a hub name or a path.",
    )
    columns: dict | None = setting(
        None,
        "Which column holds what, as in `columns.prompt=question`; when absent, by their names.",
        parse=_columns,
    )
    encoding: str | None = setting(None, "The encoding of the data's text; when absent, it is detected.")
    shuffle: bool = setting(True, "`false` reads the stream in order.")
    overfit_batch: bool = setting(False, "Repeat the first batch.")
    mask_documents: bool = setting(False, "Attention does not reach back past an end-of-text token.")
    restart_positions: bool = setting(
        False, "With `mask_documents`, learned positions count from each document's start."
    )
    pack_examples: bool | None = setting(
        None, "Pairs and conversations share sequences, unseen by one another; `false` gives each its own."
    )
    share_prefixes: bool = setting(
        True, "Packed examples that start alike read that start once, where they can."
    )
    chat_template: str | None = setting(None, "A Jinja file or `chatml`; when absent, the tokenizer's own.")
    parse_special_tokens: bool = setting(False, "A control token typed in a prompt or pair is its id.")

    @property
    def masks_attention(self) -> bool:
        return self.mask_documents or bool(self.pack_examples)


@dataclass(frozen=True)
class RunSettings:
    model_path: str | None = setting(None, "The run's folder; when absent, `runs/` plus the config's name.")
    init_from: str | None = setting(None, "A model whose weights, shape and tokenizer start the run.")
    seed: int = setting(0, "Fixes the initial weights, the data order and dropout.", least=0)
    train_steps: int = setting(1000, "The step at which training ends.", least=0, below=2**31)
    train_epochs: float | None = setting(
        None, "Passes over the training data, instead of `train_steps`.", least=1e-9
    )
    train_tokens: int | None = setting(None, "Tokens to train on, instead of `train_steps`.", least=1)
    max_hours: float | None = setting(
        None, "Save and stop within this time of the command's start; the same command goes on.", least=1e-9
    )
    early_stopping: int | None = setting(
        None, "Stop after this many evaluations in a row without a lower held-out loss.", least=1
    )
    train_batch_size: int = setting(
        8,
        "Sequences in a step, over all devices; with preferences pairs, and with rewards prompts.",
        least=1,
        below=2**31,
    )
    train_batch_tokens: int | None = setting(
        None, "The batch in tokens, instead of `train_batch_size`.", least=1, most=limits.BATCH_TOKENS
    )
    eval_batch_size: int = setting(16, "Sequences in an evaluation batch.", least=1)
    eval_steps: int = setting(20, "Held-out batches in an evaluation during training; 0 is none.", least=0)
    eval_tasks: tuple[str, ...] | None = setting(
        None,
        "Benchmarks in each evaluation: `lambada`, `lambada:FILE` or `hellaswag:FILE`.",
        parse=_eval_tasks,
    )
    predict_batch_size: int = setting(
        16, "The most samples that are generated at once.", least=1, most=limits.SAMPLES_AT_ONCE
    )
    predict_n_ctx: int | None = setting(
        None,
        "The context of samples, benchmarks and `logits`; when absent, `n_ctx`, or the model's longest if `n_ctx` "
        "was fitted to the data.",
        least=1,
    )
    iterations: int = setting(1, "gpt-neo's steps in a call. Not needed: steps are queued ahead.", least=1)
    steps_per_checkpoint: int = setting(
        5000, "Steps between checkpoints; the last step always saves.", least=0
    )
    steps_per_eval: int | None = setting(
        None, "Steps between evaluations; when absent, at each checkpoint.", least=0
    )
    steps_per_sample: int = setting(0, "Steps between samples.", least=0)
    keep_checkpoints: int = setting(
        3, "Newest checkpoints to keep, beside the best one; 0 keeps all.", least=0
    )

    @property
    def eval_interval(self) -> int:
        """Steps between evaluations; 0 is never."""
        return self.steps_per_checkpoint if self.steps_per_eval is None else self.steps_per_eval

    @property
    def benchmarks(self) -> dict[str, str | None]:
        """`eval_tasks`: each name, with its file if it has one."""
        return {
            name: path or None for name, _, path in (task.partition(":") for task in self.eval_tasks or ())
        }
