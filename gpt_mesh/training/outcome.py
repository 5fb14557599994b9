"""What a finished run shows: its held-out loss, and what the model writes."""

import contextlib
import itertools
from typing import Any

import numpy as np

from gpt_mesh.config.objective import PROMPTS
from gpt_mesh.loaded import Model
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.training.hooks.periodic import sample_text
from gpt_mesh.training.state import TrainState

_REPLY_TOKENS = 200
_SHOWN_CHARACTERS = 600
_ROWS_TRIED = 64  # In a mixture, most may be plain text.


def lines(state: TrainState, metrics: dict[str, Any]) -> list[str]:
    """`metrics` are the last step's. All processes must call it."""
    found, model, run = [], state.model, state.config.run
    declared = state.config.model.declaration
    if (after := metrics.get("eval_loss")) is not None:
        before = state.progress.eval_loss_before
        name, sign = ("reward", -1) if declared.records == PROMPTS else ("loss", 1)
        figures = " -> ".join(f"{sign * loss + 0:.4f}" for loss in (before, after) if loss is not None)
        found.append(f"held-out {name} {figures}")
        if declared.headline not in (None, name):
            found.append(f"held-out {declared.headline} {metrics[f'eval_{declared.headline}']:.4f}")
        if before is not None and after > before:
            state.note(f"Tuning made the held-out {name} worse. Try a lower lr or fewer train_epochs.")
    if run.init_from and (prompt := _prompt(model)):
        options = SamplingOptions(temperature=0, max_new_tokens=_REPLY_TOKENS)
        text = model.inputs.data.tokenizer.decode(prompt)
        shown = "..." * (len(text) > _SHOWN_CHARACTERS) + text[-_SHOWN_CHARACTERS:]
        found.append(f"prompt:\n{shown.rstrip()}\nreply:\n{model.sample([prompt], options)[0]['text']}")
    elif run.steps_per_sample:
        found.append(f"sample:\n{sample_text(model)}")
    return found


def _prompt(model: Model) -> list[int] | None:
    """The ids before the first answer in the held-out data, or failing that in the training data."""
    corpus, n_vocab = model.inputs.data.corpus, model.config.model.vocab_size
    if not corpus.has_examples:
        return None
    if model.config.model.declaration.has_groups:
        held_out = (record for source in corpus.held_out_sources for record in source.records(n_vocab))
        return next(held_out, corpus.records(0, 1, n_vocab=n_vocab)[0]).ids.tolist()
    rows = (
        corpus.held_out(1, n_vocab=n_vocab) if corpus.has_held_out else corpus.batches(0, 1, n_vocab=n_vocab)
    )
    with contextlib.closing(rows):
        for row in itertools.islice(rows, _ROWS_TRIED):
            if "firsts" in row and row["firsts"].any():
                return row["ids"][0, : np.flatnonzero(row["weights"][0])[0] + 1].tolist()
    return None
