"""From `train_epochs` or `train_tokens` to steps."""

import math
from fractions import Fraction

from gpt_mesh.config.config import Config
from gpt_mesh.errors import InputError


def steps_for_tokens(config: Config, step: int, tokens_done: int) -> int:
    """The first step that reaches `train_tokens`. What is done counts as it was, should the batch have changed."""
    left = Fraction((config.run.train_tokens or 0) - tokens_done, config.batch_size * config.model.n_ctx)
    return _checked("train_tokens", step + math.ceil(left))


def steps_for_epochs(config: Config, step: int, sequences_done: int, sequences: int) -> int:
    """Likewise for `train_epochs`, over data of so many sequences."""
    if config.data.overfit_batch:
        raise InputError("train_epochs: overfit_batch never gets through the data. Use train_steps.")
    wanted = Fraction(str(config.run.train_epochs)) * sequences  # As typed: the float 0.1 is over a tenth.
    return _checked("train_epochs", step + math.ceil((wanted - sequences_done) / config.batch_size))


def _checked(key: str, steps: int) -> int:
    if steps >= 2**31:
        raise InputError(
            f"{key}: takes {steps:,} steps, over the limit of 2^31. Lower it, or raise the batch."
        )
    return max(0, steps)
