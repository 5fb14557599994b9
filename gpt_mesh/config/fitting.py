"""Fitting the settings that a config leaves open to the size of the data. docs/finetuning.md has the reasons.

Nothing here looks at the devices, so a run has the same numbers on any machine.
"""

import math
from typing import Any

from gpt_mesh.config import budget
from gpt_mesh.config.config import Config
from gpt_mesh.config.objective import PROMPTS
from gpt_mesh.config.run import BATCHES, LENGTHS

_CONTEXT_STEP = 64
_TEXT_CONTEXT = 1024
_SHARING_TOKENS = 512  # Room in a row for more replies to its prompt.
_FEWEST_SEQUENCES = 32  # Into which a short text is cut.
_FEWEST_STEPS = 32  # The last step then overshoots an epoch budget by little.

_RATE_OF_ADAPTERS = 5e-4
_RATE_TIMES_WIDTH = 0.04  # Adam's step changes a layer's output in proportion to its width.
_MOST_RATE = 1e-3
_EPOCHS, _TOKENS_TO_REPEAT = 2, 20_000_000  # Larger data is read once.
_MOST_BATCH_TOKENS = 1 << 17
_EVALUATIONS = range(2, 11)
_EVALUATED_TOKENS = 1 << 17
_LEAST_PROMPTS, _PROMPTS_IN_A_STEP, _PROMPTS_EVALUATED, _ROLLOUTS_AT_ONCE = 1024, 8, 128, 32


def with_context(config: Config, longest_example: int | None, text_tokens: int | None) -> Config:
    """For a tuning run without `n_ctx`. The arguments are None for kinds of data that it lacks."""
    positions = config.model.positions
    for_text = min(positions, _TEXT_CONTEXT) if config.shipped else positions
    if text_tokens:
        for_text = min(for_text, _rounded_up(text_tokens // _FEWEST_SEQUENCES))
    declared = config.model.declaration
    shared = min((declared.replies - 1) * (declared.reply_tokens + 2), _SHARING_TOKENS)
    needed = [_rounded_up(longest_example + shared)] if longest_example else []
    n_ctx = min(positions, max([*needed, for_text] if text_tokens or not needed else needed))
    if tokens := config.run.train_batch_tokens:  # It must hold whole sequences.
        divisors = [size for size in range(1, min(tokens, positions) + 1) if tokens % size == 0]
        n_ctx = next((size for size in divisors if size >= n_ctx), divisors[-1])
    config = config.replace(n_ctx=n_ctx)
    return config.with_defaults(predict_n_ctx=config.model.longest_text)


def for_tuning(config: Config, sequences: int | None, held_out_sequences: int) -> Config:
    """The rate, the batch and the length, and for `finetune` the warm-up and the intervals too."""
    config = config.with_defaults(lr=_rate(config))
    if not sequences:
        return config
    n_ctx, declared = config.model.n_ctx, config.model.declaration
    usual = _EPOCHS if sequences * n_ctx <= _TOKENS_TO_REPEAT else 1
    if declared.records == PROMPTS:  # Each pass over a prompt draws new replies.
        usual = max(1, math.ceil(_LEAST_PROMPTS / sequences))
        config = config.with_defaults(
            train_batch_size=_PROMPTS_IN_A_STEP, predict_batch_size=_ROLLOUTS_AT_ONCE
        )
        config = config.with_defaults(eval_steps=_PROMPTS_EVALUATED // config.run.eval_batch_size or 1)
    epochs = config.run.train_epochs or usual
    in_all = config.run.train_tokens / n_ctx if config.run.train_tokens else epochs * sequences
    # Twice the root of all tokens, so that more data brings both larger and more steps.
    rows = min(2 * math.sqrt(in_all * n_ctx), _MOST_BATCH_TOKENS) / n_ctx
    rows = max(1, min(rows, in_all / _FEWEST_STEPS))
    config = _with_missing(config, train_batch_size=2 ** round(math.log2(rows)))
    config = config.with_defaults(train_steps=math.ceil(epochs * sequences / config.batch_size))
    if not config.shipped:
        return config
    steps, eval_rows = _steps(config, sequences), config.run.eval_batch_size
    config = _with_missing(config, eval_steps=max(1, _EVALUATED_TOKENS // (eval_rows * n_ctx)))
    # Scoring a sequence costs a third of training on it, so this many evaluations add a tenth to the run.
    evaluated = min(held_out_sequences, config.run.eval_steps * eval_rows)
    affordable = int(0.3 * steps * config.rows / max(1, evaluated))
    interval = math.ceil(steps / min(max(affordable, _EVALUATIONS[0]), _EVALUATIONS[-1]))
    return config.with_defaults(
        warmup_steps=min(config.optimizer.warmup_steps, steps // 10),
        steps_per_checkpoint=max(1, min(config.run.steps_per_checkpoint, interval)),
    )


def for_pretraining(config: Config, sequences: int | None) -> Config:
    """Lowers a batch or a warm-up that nobody typed, if it would swallow the run."""
    if config.run.train_epochs and not sequences:
        return config
    if any(config[key] for key in LENGTHS[1:]) and not any(map(config.given.get, BATCHES)):
        rows = config.batch_size
        while rows > 1 and _steps(config, sequences) < _FEWEST_STEPS:
            rows //= 2
            config = config.with_defaults(**_batch(config, rows))
    steps = _steps(config, sequences)
    if config.optimizer.warmup_steps > steps / 3:
        return config.with_defaults(warmup_steps=steps // 10)
    return config


def _with_missing(config: Config, **values: Any) -> Config:
    return config.with_defaults(**values | config.defaults)


def _rate(config: Config) -> float:
    whole = min(_RATE_TIMES_WIDTH / config.model.n_embd, _MOST_RATE)
    return float(
        f"{(_RATE_OF_ADAPTERS if config.tuning.lora_rank else whole) * config.model.declaration.rate:.0e}"
    )


def _batch(config: Config, rows: int) -> dict[str, Any]:
    """In the config's own unit, since a batch in tokens is accumulated freely."""
    if config.run.train_batch_tokens:
        return {"train_batch_tokens": rows * config.model.n_ctx}
    return {"train_batch_size": rows}


def _steps(config: Config, sequences: int | None) -> int:
    if config.run.train_tokens:
        return budget.steps_for_tokens(config, 0, 0)
    if config.run.train_epochs and sequences:
        return budget.steps_for_epochs(config, 0, 0, sequences)
    return config.run.train_steps


def _rounded_up(tokens: int) -> int:
    return max(1, math.ceil(tokens / _CONTEXT_STEP)) * _CONTEXT_STEP
