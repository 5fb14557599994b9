"""The two programs of sampling: a pass over the prompts, then a loop of one token at a time."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from gpt_mesh import ops
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import tf
from gpt_mesh.model import Tokens, gpt
from gpt_mesh.ops.elementwise import soft_capped
from gpt_mesh.ops.linear import times_transposed
from gpt_mesh.placement import PlacedModel
from gpt_mesh.placement.weights import DeviceWeights, cast_once
from gpt_mesh.sampling.cache import EmptyCache, FedCache
from gpt_mesh.sampling.choose import Stages, choose, with_seen

STEPS_PER_CALL = 32


@dataclass(frozen=True)
class Decoder:
    model: PlacedModel
    n_tokens: int  # Ids from here on are never drawn.
    restart_positions: bool = False
    stages: Stages | None = None  # Fixes them, since a GPU asks the host about each branch.

    def prefill(
        self, device: Device, slices: Mapping[str, Any], inputs: Mapping[str, tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        """The keys and values of `ids` [rows, width]. With `starts` and `origins`, a row holds several texts."""
        feeds = {**inputs, "positions": ops.positions_of(inputs["ids"])}
        graph, tokens = self._graph(device, feeds["ids"].shape, feeds)
        cache = EmptyCache()
        head, _ = gpt(graph, self.model.settings, tokens, self.model.dtype, cache=cache)
        # A loop over layers runs whole. Without one, most of the last layer is not needed.
        outputs = [*cache.tensors.values(), *[head.hidden] * graph.options.scan_layers]
        results = graph.lower(device, feeds, DeviceWeights(device, self.model.storage, slices), outputs)
        return dict(zip(cache.tensors, results, strict=False))

    def extend(
        self, device: Device, slices: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> tuple[tf.Tensor, dict]:
        """Draws `steps` tokens. Returns them as [all rows, STEPS_PER_CALL], and the device's next `state`.

        For each row the state has its last `token`, which the `cache` lacks, and that token's `position` there; the
        `totals` of its text, its random `keys`, and the tokens `seen`. The cache must have room in every row that
        still matters. If documents are masked, it also has the `start` of each row's document, and the `eos_id` that
        starts another.
        """
        rows, cached = inputs["state"]["token"].shape[0], inputs["state"]["cache"].values()
        length = min((x.shape[-2] for x in cached), default=self.model.context)
        masks = "start" in inputs["state"]
        graph, tokens = self._graph(
            device, (rows, 1), ["starts"] * masks + ["origins"] * self.restart_positions
        )
        cache = FedCache(tokens.positions, length)
        head, _ = gpt(graph, self.model.settings, tokens, self.model.dtype, cache=cache)
        cast = cast_once(self.model.storage, slices, graph.needed(head.tensors))
        weights, numbers = DeviceWeights(device, self.model.storage, slices, cast=cast), inputs["numbers"]

        def body(step: tf.Tensor, drawn: tf.Tensor, state: dict) -> tuple:
            positions, buffers = tf.minimum(state["position"], length - 1), dict(state["cache"])
            feeds = {"ids": state["token"][:, None], "positions": positions[:, None]}
            if masks:
                start = tf.where(tf.equal(state["token"], state["eos_id"]), positions, state["start"])
                feeds |= {"starts": start[:, None], "origins": start[:, None]}
                state = state | {"start": start}
            hidden, *head_weights = graph.lower(device, feeds, weights, head.tensors, buffers)
            logits = self._logits(device, hidden[:, 0], *head_weights)
            token = choose(numbers, logits, state["seen"], state["keys"], state["totals"], self.stages)
            state = state | {"token": token, "position": positions + 1, "cache": buffers}
            state |= {
                "seen": with_seen(numbers, state["seen"], token, self.stages),
                "totals": state["totals"] + 1,
            }
            return step + 1, tf.where(tf.equal(tf.range(STEPS_PER_CALL), step), token[:, None], drawn), state

        start = 0, tf.zeros([rows, STEPS_PER_CALL], tf.int32), inputs["state"]
        _, drawn, state = jit.loop(lambda step, *_: step < inputs["steps"], body, start)
        return device.gather(drawn, self.model.storage.batch_axes, 0), state

    def _graph(self, device: Device, shape: Any, fed: Container[str]) -> tuple[ops.Graph, Tokens]:
        graph = self.model.graph()
        return graph, Tokens.of(graph, shape[0] * device.layout.parts("batch"), shape[1], fed)

    def _logits(
        self, device: Device, hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor | None = None
    ) -> tf.Tensor:
        logits = device.sum(times_transposed(hidden, table), device.layout.axes_of("embd"))
        logits = logits if bias is None else tf.cast(logits, tf.float32) + bias
        logits = soft_capped(logits, self.model.settings.logit_softcap)
        return device.gather(logits, device.layout.axes_of("vocab"), 1)[:, : self.n_tokens]
