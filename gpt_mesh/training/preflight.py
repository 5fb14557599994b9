"""How long a run is, and what must hold before it starts. This needs no TensorFlow."""

import contextlib

from gpt_mesh import plugins
from gpt_mesh.checkpoint import settings, upgrade
from gpt_mesh.config import Config, budget
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation.items import read_items
from gpt_mesh.inputs import Inputs


def train_steps(inputs: Inputs) -> int:
    """The step at which the run ends, however its length was given."""
    config, done = inputs.config, inputs.progress
    if config.run.train_tokens:
        return budget.steps_for_tokens(config, done.step, done.tokens)
    if not config.run.train_epochs:
        return config.run.train_steps
    if not config.data.datasets:
        raise InputError("train_epochs: counts passes over `datasets`, which is not set. Add datasets=PATH.")
    corpus = inputs.data.corpus
    position = done.position if done.data_fingerprint in (None, corpus.fingerprint) else 0
    return budget.steps_for_epochs(config, done.step, position, corpus.sequences_per_epoch)


def step_config(inputs: Inputs) -> Config:
    """What a step is planned from: with the length as `train_steps`, and the packing that the data has."""
    config = inputs.planned().replace(train_steps=train_steps(inputs))
    with contextlib.suppress(InputError):  # An input_fn needs no data that can be read.
        is_packed = bool(config.data.datasets) and inputs.data.corpus.is_packed
        shares = is_packed and inputs.data.corpus.shares_prefixes
        return config.replace(pack_examples=is_packed, share_prefixes=shares)
    return config


def check(inputs: Inputs, has_input_fn: bool = False) -> None:
    config, run = inputs.config, inputs.config.run
    inputs.require_plugins("objective")
    config.model.refuse_idle(config.given)
    inputs.check_companion()
    if has_input_fn and config.model.declaration.has_groups:
        raise InputError(f"input_fn: the objective {config.objective} reads records. Give them as datasets.")
    if inputs.source and inputs.resumes:
        settings.resumed(config, inputs.source)  # A stored run may be opened with a shorter context.
        settings.check_origins(config, inputs.source)
    if run.train_epochs and has_input_fn:
        raise InputError(
            "train_epochs: an input_fn does not say how long it is. Use train_steps or train_tokens."
        )
    steps = train_steps(inputs)
    if run.early_stopping:
        if not inputs.data.has_held_out:
            raise InputError("early_stopping: there is no held-out data to judge by. Set eval_datasets.")
        if not run.eval_steps:
            raise InputError("early_stopping: eval_steps=0 turns evaluations off. Raise it.")
        if not run.eval_interval or run.eval_interval >= steps > inputs.progress.step:
            raise InputError(
                f"early_stopping: nothing is evaluated before the last step, {steps}. Set steps_per_eval below that."
            )
    for task, path in run.benchmarks.items():
        read_items(task, path)
    if has_input_fn:
        return
    plugins.declaration_of(config.model).refuse_columns("datasets")
    if not config.data.datasets:
        raise InputError(
            "datasets: is not set. Add datasets=PATH, a text file or a folder from `gpt-mesh tokenize`."
        )
    if (
        inputs.progress.data_fingerprint not in (None, inputs.data.corpus.fingerprint)
        and run.model_path is None
    ):
        raise settings.another_run(config, "holds a run on other data")


def has_new_held_out(inputs: Inputs) -> bool:
    """Whether the run that resumes was evaluated on other tokens, so that its losses do not compare."""
    if not (inputs.source and inputs.progress.data_fingerprint and inputs.data.is_set):
        return False
    corpus, runs = inputs.data.corpus, (settings.as_stored(inputs.source).run, inputs.config.run)
    if len({min(run.eval_steps * run.eval_batch_size, corpus.held_out_sequences) for run in runs} - {0}) > 1:
        return True
    if stored := inputs.progress.held_out_fingerprint:
        return stored != corpus.held_out_fingerprint
    return upgrade.has_new_held_out(inputs.source, inputs.config, corpus.fingerprint)
