"""The loss of a model on held-out data: a run's own, a file, or an `input_fn`."""

import contextlib
from collections.abc import Callable
from typing import Any

from gpt_mesh.config import Config
from gpt_mesh.data import input_fn_batches
from gpt_mesh.evaluation import loss
from gpt_mesh.evaluation.objective import ObjectiveScorer
from gpt_mesh.evaluation.request import Request
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.inputs import Inputs
from gpt_mesh.mesh.faults import plain_errors

InputFn = Callable[[Config], Any]


def held_out_loss(
    inputs: Inputs, place: Callable[[], Scorer | ObjectiveScorer], request: Request, input_fn: InputFn | None
) -> dict[str, Any]:
    """`place` loads the model. It is called once the data is open, so that a mistake there shows at once."""
    config = inputs.config
    size, n_vocab = config.run.eval_batch_size, config.model.vocab_size
    corpus = None if input_fn else inputs.held_out(request.data)
    tokenizer = (corpus and corpus.named_tokenizer) or inputs.likely_tokenizer
    scorer = place()  # This starts TensorFlow's runtime, which must happen before the user's code runs.
    if input_fn:
        batches = input_fn_batches(
            input_fn(config), 0, size, n_ctx=config.model.n_ctx, n_vocab=n_vocab, pad_last=True
        )
        sources = [loss.Source("input_fn", 1, 0, size, batches)]
    else:
        assert corpus
        sources = [
            loss.Source(one.name, one.weight, one.sequences, size, one.batches(size, n_vocab))
            for one in corpus.held_out_sources
        ]
    with contextlib.ExitStack() as stack, plain_errors():
        for source in sources:
            stack.callback(source.batches.close)
        if isinstance(scorer, ObjectiveScorer):
            return loss.objective_loss(scorer, sources, request, inputs.masking_eos_id)
        return loss.held_out_loss(scorer, sources, request, tokenizer, inputs.masking_eos_id)
