"""A user's objective, as a plug-in has registered it."""

import functools

import numpy as np

from gpt_mesh import ops, plugins
from gpt_mesh.config.objective import Declaration
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.objectives.logprobs import OfLogprobs
from gpt_mesh.objectives.objective import DeviceBatch


class Registered(OfLogprobs):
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

    def columns(self, graph: ops.Graph, dims: list[mtf.Dimension]) -> dict[str, mtf.Tensor]:
        _check_rows_are_apart(self._plugin, self.settings.n_ctx)
        own = {name: graph.input(name, dims, tf.int32) for name in ("ids", "targets")}
        return (
            own | {"weights": graph.input("given_weights", dims, tf.float32)} | super().columns(graph, dims)
        )

    def function(self, logprobs: tf.Tensor, columns: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        return _called(self._plugin, -logprobs, columns)

    @property
    def _plugin(self) -> plugins.Plugin:
        return plugins.find("objective", self.settings.objective_name)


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
