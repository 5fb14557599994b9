"""What a 16-bit type costs a stored model, measured on a short text against float32.

It runs on the host's CPU and reads one layer at a time, so it needs no layout, and no memory for the whole model.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpt_mesh import ops
from gpt_mesh.checkpoint import adapters
from gpt_mesh.checkpoint.source import Source, whole_region
from gpt_mesh.checkpoint.vocabulary import Grown
from gpt_mesh.config import ModelSettings
from gpt_mesh.config.layout import Layout
from gpt_mesh.config.model import LayerType
from gpt_mesh.data.cache import cached
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.collectives import XlaCollectives
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.hardware import host_cpu
from gpt_mesh.mesh.programs import Ref
from gpt_mesh.mesh.shim import mtf, tf, without_stack_traces
from gpt_mesh.model.gpt import block, embedding, head, parameters_of
from gpt_mesh.model.scope import Dimensions, Scope, Tokens
from gpt_mesh.placement import Storage
from gpt_mesh.placement.weights import DeviceWeights
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.encoding import Encoder

_TOKENS = 128
_TEXT = (
    "The ferry left the harbour at 7:40 on Monday, an hour later than planned, with 52 passengers and a load of "
    'apples. "We will make up the time," said the captain, but nobody on board believed her.\n\n'
    "A prime number is a whole number above 1 that has no divisors other than 1 and itself. The first few are "
    "2, 3, 5, 7 and 11. How would you test for one in Python?\n\n"
    "def is_prime(n):\n    return n > 1 and all(n % i for i in range(2, n))\n\n"
    "This is slow for large numbers, because it tries every divisor in turn. It is enough to stop at the square root."
)
_MASKED = slice(3, None, 4)


def rounding_cost(
    source: Source, settings: ModelSettings, tokenizer: Tokenizer | None, precision: str
) -> float:
    """The share by which the loss grows in `precision`. It is not finite if the model overflows there.

    This is the KL divergence from the float32 predictions over their entropy: the expected growth on text that the
    model predicts well. It varies far less than the loss of the one true token.
    """
    source, ids = adapters.for_tuning(Grown.of(source), ops.Tuning()), _ids(settings, tokenizer)
    # A corner of every tensor tells one model from another without reading all of it.
    corners = [
        np.asarray(source.read(name, p.shape, tuple(slice(0, min(4, size)) for size in p.shape))).tobytes()
        for name, p in parameters_of(settings).items()
    ]
    key = source.path, settings, ids.tolist(), precision, corners
    return float(
        cached("rounding", [], lambda: {"cost": _measured(source, settings, ids, precision)}, *key)["cost"]
    )


def _ids(settings: ModelSettings, tokenizer: Tokenizer | None) -> np.ndarray:
    text = Encoder(tokenizer).prompt(_TEXT) if tokenizer else list(_TEXT.encode())
    ids = np.array(text[: min(_TOKENS, settings.n_ctx)], np.int32) % settings.vocab_size
    if not settings.is_causal and settings.mlm_mask_id is not None:
        ids[_MASKED] = settings.mlm_mask_id
    return ids[None]


def _measured(source: Source, settings: ModelSettings, ids: np.ndarray, precision: str) -> float:
    def part(function: Callable[[Scope, mtf.Tensor], mtf.Tensor]) -> _Part:
        return _Part(function, settings, ids, [tf.float32, tf.as_dtype(precision)])

    @functools.cache
    def layer(kind: LayerType) -> _Part:
        return part(lambda scope, x: block(scope, range(1), kind, x)[0])

    with tf.device(host_cpu().names[0]), jit.targeting(jit.JitMode.OFF), without_stack_traces():
        streams = part(lambda scope, _: embedding(scope)).run(source, [None, None])
        for index, kind in enumerate(settings.layer_types):
            streams = layer(kind).run(source, streams, index)
        logits = part(lambda scope, x: ops.logits(head(scope, x))).run(source, streams)
        scored = slice(None) if settings.is_causal else _MASKED
        exact, rounded = (tf.nn.log_softmax(tf.cast(x[0, scored], tf.float32)) for x in logits)
        shares = tf.exp(exact)
        return float(tf.reduce_sum(shares * (exact - rounded)) / -tf.reduce_sum(shares * exact))


class _Part:
    """The embedding, a kind of layer or the head, in each of `dtypes`. It is traced once, and fed its weights."""

    def __init__(
        self,
        function: Callable[[Scope, mtf.Tensor], mtf.Tensor],
        settings: ModelSettings,
        ids: np.ndarray,
        dtypes: list[tf.DType],
    ) -> None:
        self._ids, self._graph = ids, ops.Graph()
        graph, dims = self._graph, Dimensions(self._graph, settings)
        tokens = Tokens.of(graph, *ids.shape)
        self._outputs = [
            function(
                Scope(graph, settings, dims, tokens, dtype),
                graph.input(str(i), [*tokens.ids.shape.dims, dims.embd], tf.float32),
            )
            for i, dtype in enumerate(dtypes)
        ]
        self._traced = tf.function(self._lowered, autograph=False)

    def run(self, source: Source, streams: list[Any], layer: int = 0) -> list[tf.Tensor]:
        """Takes and gives one tensor for each type."""
        weights = {
            name: tf.constant(
                source.read(name.replace("layer_0/", f"layer_{layer}/"), p.shape, whole_region(p.shape))
            )
            for name, p in self._graph.parameters.items()
        }
        return self._traced(weights, streams)

    def _lowered(self, weights: dict[str, tf.Tensor], streams: list[Any]) -> list[tf.Tensor]:
        ids, device = tf.constant(self._ids), Device(Layout(), tf.constant(0), XlaCollectives(Layout()))
        feeds = {"ids": ids, "positions": ops.positions_of(ids), **{str(i): x for i, x in enumerate(streams)}}
        reader = DeviceWeights(device, Storage(Layout()), {name: Ref(x) for name, x in weights.items()})
        return self._graph.lower(device, feeds, reader, self._outputs)
