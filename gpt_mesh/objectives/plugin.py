"""A user's objective: a TensorFlow function of the tokens' log-probabilities and the batch's columns.

The head scores the tokens first. The function's gradient then gives each token a coefficient, and the head runs again.
"""

import functools

import numpy as np

from gpt_mesh import ops, plugins
from gpt_mesh.config.objective import Declaration
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.objectives.objective import DeviceBatch, Objective, targets_of, weights_of
from gpt_mesh.ops.slicewise import Slicewise


class Registered(Objective):
    """The plug-in is looked up only when it is needed, since such a model samples without it."""

    needs_whole_rows = True

    @property
    def protocol(self) -> str:  # type: ignore[override]
        return f"the objective {self.settings.objective}, in {{}}"

    @property
    def declared(self) -> Declaration:
        return self._plugin.declared

    def prepare(self, batch: DeviceBatch, key: tf.Tensor) -> DeviceBatch:
        weights = given = batch["weights"]
        if self.declared.normalizer == "rows":
            weights = tf.math.divide_no_nan(given, tf.reduce_sum(given, 1, keepdims=True))
        return {**super().prepare(batch, key), "weights": weights, "given_weights": given}

    def losses(self, graph: ops.Graph, head: ops.Head) -> list[mtf.Tensor]:
        return self._applied(graph, head)[:-1]

    def gradients(self, graph: ops.Graph, head: ops.Head) -> tuple[list[mtf.Tensor], list[mtf.Tensor]]:
        *losses, coefficients = self._applied(graph, head)
        targets, weights = targets_of(graph, head), weights_of(graph, head)
        return losses, ops.loss_and_gradients(head, targets, weights, self.settings.z_loss, coefficients)[1]

    @property
    def _plugin(self) -> plugins.Plugin:
        return plugins.find("objective", self.settings.objective_name)

    def _applied(self, graph: ops.Graph, head: ops.Head) -> list[mtf.Tensor]:
        """The loss, the metrics, and the derivative of the weighted losses by each token's cross-entropy."""
        plugin, declared = self._plugin, self.declared
        _check_rows_are_apart(plugin, self.settings.n_ctx)
        # The function sees whole rows, however the layout splits them.
        entropies = ops.rename(ops.score(head, targets_of(graph, head))[0], "sequence", "whole_sequence")
        dims = entropies.shape.dims
        columns = {name: graph.input(name, dims, tf.int32) for name in ("ids", "targets")}
        columns["weights"] = graph.input("given_weights", dims, tf.float32)
        columns |= {name: graph.input(name, dims, tf.float32) for name in declared.token_columns}
        columns |= {name: graph.input(name, dims[:1], tf.float32) for name in declared.row_columns}

        def apply(entropies: tf.Tensor, weights: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
            results = _called(plugin, entropies, dict(zip(columns, values, strict=True)))
            return [*results, *tf.gradients(results[0], entropies, weights, unconnected_gradients="zero")]

        inputs = [entropies, graph.input("weights", dims, tf.float32), *columns.values()]
        outputs = Slicewise(apply, inputs, [(dims, tf.float32)] * (2 + len(declared.metrics))).outputs
        return [ops.rename(x, "whole_sequence", "sequence") for x in outputs]


def _called(plugin: plugins.Plugin, entropies: tf.Tensor, batch: dict[str, tf.Tensor]) -> list[tf.Tensor]:
    """The loss and the metrics for each token. They are 0 where it does not count, whatever the function gives."""
    counts, names = batch["weights"] > 0, ["loss", *plugin.declared.metrics]
    with plugin.blamed():
        given = plugin.function(tf.where(counts, -entropies, 0.0), batch)
        given = given if isinstance(given, dict) else {"loss": given}
        values = {name: tf.cast(x, tf.float32) for name, x in given.items()}
    if values.keys() != set(names):
        raise plugin.fault(
            f"returns {list(values)}, and declares {names}. Make `metrics` name all but the loss"
        )
    for name, x in values.items():
        if x.shape not in (counts.shape, counts.shape[:1]):
            raise plugin.fault(f"gives its {name} the shape {x.shape}. Return [rows, n_ctx] or [rows]")
    return [tf.where(counts, tf.reshape(values[name], [counts.shape[0], -1]), 0.0) for name in names]


@functools.lru_cache(16)
def _check_rows_are_apart(plugin: plugins.Plugin, n_ctx: int) -> None:
    """A function that mixes rows would give other numbers for each layout and micro-batch."""
    rng, declared = np.random.default_rng(0), plugin.declared
    entropies = rng.random((5, n_ctx), np.float32) + 0.1
    batch: dict[str, np.ndarray] = {
        name: rng.random((5, *x), np.float32) for name, x in declared.shapes(n_ctx).items()
    }
    batch |= {name: rng.integers(0, 2, entropies.shape, np.int32) for name in ("ids", "targets")}
    batch["weights"] = np.tril(np.ones_like(entropies), n_ctx // 2)

    @tf.function(autograph=False)
    def results(first: int) -> list[tf.Tensor]:
        x, *values = (tf.constant(one[first:]) for one in (entropies, *batch.values()))
        found = _called(plugin, x, dict(zip(batch, values, strict=True)))
        if tf.gradients(found[0], x)[0] is None:
            raise plugin.fault("has a loss without a gradient. Compute it from the log-probabilities")
        return [one[-2:] for one in found]

    with tf.init_scope():
        if not np.allclose(results(0), results(3), rtol=1e-4, atol=1e-6, equal_nan=True):
            raise plugin.fault(
                "gives a row a result that depends on other rows or on chance, so each layout would give other "
                "numbers. Compute such values in input_fn, and declare them as columns"
            )
