"""An evaluation whose data is open, and which can be run on a model again and again."""

import contextlib
from collections.abc import Callable
from typing import Any

from gpt_mesh import plugins
from gpt_mesh.config import Config
from gpt_mesh.data import input_fn_batches
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation import benchmarks
from gpt_mesh.evaluation.items import read_items
from gpt_mesh.evaluation.loss import HeldOutRows, held_out_loss
from gpt_mesh.evaluation.request import Request
from gpt_mesh.inputs import Inputs
from gpt_mesh.loaded import Model
from gpt_mesh.mesh.faults import plain_errors

InputFn = Callable[[Config], Any]
Evaluation = Callable[[Model], dict[str, Any]]


def evaluation_of(inputs: Inputs, request: Request, input_fn: InputFn | None = None) -> Evaluation:
    """A mistake in the data shows here, before any weights are loaded."""
    config, size, n_vocab = inputs.config, inputs.config.run.eval_batch_size, inputs.config.model.vocab_size
    if request.task != "loss":
        items, _ = read_items(request.task, request.data), inputs.data.tokenizer
        return plain_errors()(lambda model: benchmarks.run(model.continuations, items, request.limit))
    inputs.require_plugins("objective")
    declared = plugins.declaration_of(config.model)
    if request.stride or not input_fn:
        declared.refuse_columns("stride" if input_fn else "The held-out data")
    if request.stride and declared.normalizer != "tokens":
        raise InputError("stride: cuts rows anew, and this objective counts rows. Remove it.")
    corpus = None if input_fn else inputs.data.held_out(request.data)
    tokenizer = (corpus and corpus.named_tokenizer) or inputs.data.tokenizer_if_known(n_vocab)

    def evaluate(model: Model) -> dict[str, Any]:
        sources = [
            HeldOutRows(one.name, one.weight, one.sequences, size, one.batches(size, n_vocab))
            for one in (corpus.held_out_sources if corpus else [])
        ]
        if input_fn:  # Only now, since the model's devices must start before the user's TensorFlow code runs.
            batches = input_fn_batches(
                input_fn(config), declared.shapes(config.model.n_ctx), n_vocab, 0, size
            )
            sources.append(HeldOutRows("input_fn", 1, 0, size, batches))
        with contextlib.ExitStack() as stack, plain_errors():
            for source in sources:
                stack.callback(source.batches.close)
            return held_out_loss(model.scorer, sources, request, tokenizer, config.run.seed)

    return evaluate
