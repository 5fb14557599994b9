"""All that a new run will do, counted from its settings."""

import math

from gpt_mesh.data import Corpus
from gpt_mesh.planning.forecast import Workload
from gpt_mesh.planning.plan import Plan
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.training.intervals import Intervals


def workload_of(plan: Plan, corpus: Corpus | None) -> Workload:
    """Without a corpus, the data is taken to have as much held out as an evaluation asks for."""
    config, graph = plan.config, plan.graph
    steps, every = config.run.train_steps, Intervals.of(config)

    def times(interval: int) -> int:
        """The last step counts too."""
        return -(-steps // interval) if interval else 0

    rows = config.run.eval_steps * config.run.eval_batch_size
    rows = min(rows, corpus.held_out_sequences) if corpus else rows
    saves = times(every.save or steps)
    # A pass of the engine draws a token for each of its rows.
    passes = -(-config.rows // config.run.predict_batch_size) * config.model.declaration.reply_tokens
    if rows and every.evaluate:  # An evaluation is saved if it is the best so far, as most are.
        saves += times(every.evaluate) - times(math.lcm(every.save or steps, every.evaluate))
    # Frozen weights are written once.
    stored = [(x, saves if name in graph.trained else min(saves, 1)) for name, x in graph.weights.items()]
    stored += [(slot, saves) for slot in graph.slots.values()]
    return Workload(
        steps=steps,
        evaluated_rows=times(every.evaluate) * rows,
        sampled_tokens=times(every.sample) * SamplingOptions.max_new_tokens + steps * passes,
        saved_bytes=sum(count * x.dtype.size * math.prod(x.shape) for x, count in stored),
    )
