"""An evaluation whose data is open, and which can be run on a model again and again."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from gpt_mesh import plugins, rollouts
from gpt_mesh.config import Config
from gpt_mesh.config.objective import PROMPTS
from gpt_mesh.data import Corpus, input_fn_batches
from gpt_mesh.data.batches import Batches
from gpt_mesh.data.groups import packed
from gpt_mesh.data.held_out import HeldOut
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation import benchmarks
from gpt_mesh.evaluation.items import read_items
from gpt_mesh.evaluation.loss import HeldOutRows, held_out_loss
from gpt_mesh.evaluation.request import Request
from gpt_mesh.inputs import Inputs
from gpt_mesh.loaded import Model
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.objectives.preference import Preference
from gpt_mesh.run_data import RunData

InputFn = Callable[[Config], Any]
_PAIRS_AT_ONCE = 256
Evaluation = Callable[[Model], dict[str, Any]]


def evaluation_of(inputs: Inputs, request: Request, input_fn: InputFn | None = None) -> Evaluation:
    """A mistake in the data shows here, before any weights are loaded."""
    config, size, n_vocab = inputs.config, inputs.config.run.eval_batch_size, inputs.config.model.vocab_size
    if request.task == "reward" or (request.task == "loss" and config.model.declaration.records == PROMPTS):
        return _of_rewards(inputs, request)
    if request.task != "loss":
        items, _ = read_items(request.task, request.data), inputs.data.tokenizer
        return plain_errors()(lambda model: benchmarks.run(model.continuations, items, request.limit))
    inputs.require_plugins("objective")
    inputs.check_companion()
    declared = plugins.declaration_of(config.model)
    if request.stride or not input_fn:
        declared.refuse_columns("stride" if input_fn else "The held-out data")
    if request.stride and declared.normalizer != "tokens":
        raise InputError("stride: cuts rows anew, and this objective counts rows. Remove it.")
    corpus = None if input_fn else inputs.data.held_out(request.data)
    tokenizer = (corpus and corpus.named_tokenizer) or inputs.data.tokenizer_if_known(n_vocab)

    whole = dataclasses.replace(request, steps=None, limit=None)

    def evaluate(model: Model) -> dict[str, Any]:
        asked, sources = (
            request,
            [
                HeldOutRows(one.name, one.weight, one.sequences, size, one.batches(size, n_vocab))
                for one in (corpus.held_out_sources if corpus else [])
            ],
        )
        if declared.has_groups and corpus:
            pairs = [
                _pairs(model, one, _share(request, size, one, corpus)) for one in corpus.held_out_sources
            ]
            sources, asked = [x._replace(batches=own) for x, own in zip(sources, pairs, strict=True)], whole
        if input_fn:  # Only now, since the model's devices must start before the user's TensorFlow code runs.
            batches = input_fn_batches(
                input_fn(config), declared.shapes(config.model.n_ctx), n_vocab, 0, size
            )
            sources.append(HeldOutRows("input_fn", 1, 0, size, batches))
        with contextlib.ExitStack() as stack, plain_errors():
            for source in sources:
                stack.callback(source.batches.close)
            return held_out_loss(model.scorer, sources, asked, tokenizer, config.run.seed)

    return evaluate


def rewarded_inputs(inputs: Inputs) -> Inputs:
    """Those of any model, with its data read as prompts."""
    config = inputs.config
    if config.model.declaration.records == PROMPTS:
        return inputs
    config = config.replace(objective="reward", n_ctx=config.context, train_batch_size=1, layout="auto")
    return dataclasses.replace(inputs, config=config, data=RunData(config, inputs.source))


def _of_rewards(inputs: Inputs, request: Request) -> Evaluation:
    inputs = rewarded_inputs(inputs)
    inputs.require_plugins("objective")
    corpus, settings, size = (
        inputs.data.held_out(request.data),
        inputs.config.model,
        inputs.config.run.eval_batch_size,
    )

    def evaluate(model: Model) -> dict[str, Any]:
        sources = (
            itertools.islice(one.records(settings.vocab_size), _share(request, size, one, corpus))
            for one in corpus.held_out_sources
        )
        return rollouts.evaluate(model, settings, itertools.chain(*sources))  # type: ignore[arg-type]

    return evaluate


def _pairs(model: Model, source: HeldOut, most: int | None) -> Batches:
    objective, settings = model.scorer.objective, model.config.model
    assert isinstance(objective, Preference)
    records = itertools.islice(source.records(settings.vocab_size), most)
    while some := list(itertools.islice(records, _PAIRS_AT_ONCE)):
        groups = list(map(objective.group, some))  # type: ignore[arg-type]
        yield packed(groups, settings.n_ctx, objective.declared.token_columns)


def _share(request: Request, batch_size: int, source: HeldOut, corpus: Corpus) -> int | None:
    """How many of this source's records are evaluated."""
    most = min(filter(None, [request.limit, request.steps and request.steps * batch_size]), default=None)
    return most and max(1, round(most * source.weight / sum(one.weight for one in corpus.held_out_sources)))
