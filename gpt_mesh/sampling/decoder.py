"""The programs of sampling: a pass over prompts, one that goes on with a text, and a loop of one token at a time."""

import functools
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from gpt_mesh import ops
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import tf
from gpt_mesh.model import Tokens, gpt
from gpt_mesh.ops.elementwise import soft_capped
from gpt_mesh.ops.operation import STATE
from gpt_mesh.placement import PlacedModel
from gpt_mesh.placement.weights import DeviceWeights, cast_once
from gpt_mesh.sampling import compiling
from gpt_mesh.sampling.cache import EmptyCache, FedCache
from gpt_mesh.sampling.choose import SCORES, Chooser, Stages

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
        """The keys and values of `ids` [rows, width]. With `starts` and `origins`, a row holds several texts.

        A recurrent state is that after each row's `lengths` tokens.
        """
        feeds = {**inputs, "positions": ops.positions_of(inputs["ids"])}
        graph, tokens = self._graph(device, feeds["ids"].shape, feeds)
        cache = EmptyCache()
        head, _ = gpt(graph, self.model.settings, tokens, self.model.dtype, cache=cache)
        # A loop over layers runs whole. Without one, most of the last layer is not needed.
        outputs = [*cache.tensors.values(), *[head.hidden] * graph.options.scan_layers]
        results = graph.lower(device, feeds, DeviceWeights(device, self.model.storage, slices), outputs)
        return dict(zip(cache.tensors, results, strict=False))

    def read_on(
        self, device: Device, slices: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> dict[str, tf.Tensor]:
        """The `cache` with the keys and values of more `ids`, at their `positions`. It has those of all before."""
        graph, tokens = self._graph(device, inputs["ids"].shape, inputs)
        buffers = dict(inputs["cache"])
        cache = FedCache(tokens.positions, self._length_of(buffers))
        head, _ = gpt(graph, self.model.settings, tokens, self.model.dtype, cache=cache)
        graph.lower(device, inputs, DeviceWeights(device, self.model.storage, slices), [head.hidden], buffers)
        return buffers

    def extend(
        self, device: Device, slices: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> tuple[tf.Tensor, dict]:
        """Draws for `steps` steps, or `until` only so many rows go on. Returns a record, and the next `state`.

        The record is [all rows, STEPS_PER_CALL, 1 + SCORES]: each id, or -1 once its row has ended, and its scores.
        Each row has its `numbers`, its random `keys`, and the ids that end it, `ends`. The state has its last `token`,
        which the `cache` lacks, and that token's `position` there; the `totals` of its text, the tokens `seen`, and how
        many it has `left` to draw, for which the cache must have room. If documents are masked, each row also has
        the `start` of its document, and the `eos_id` that starts another.
        """
        if not compiling.compiles_whole(self.model, inputs["keys"].shape[0], inputs["state"]["cache"]):
            return self._extend(device, slices, inputs)
        with jit.targeting(jit.JitMode.WHOLE):
            whole = functools.partial(self._extend, device, slices)
            return tf.function(whole, jit_compile=True, autograph=False)(inputs)

    def _extend(
        self, device: Device, slices: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> tuple[tf.Tensor, dict]:
        rows, length = inputs["keys"].shape[0], self._length_of(inputs["state"]["cache"])
        masks, axes = "eos_id" in inputs, self.model.storage.batch_axes
        graph, tokens = self._graph(
            device, (rows, 1), ["lengths"] + ["starts"] * masks + ["origins"] * self.restart_positions
        )
        cache = FedCache(tokens.positions, length)
        head, _ = gpt(graph, self.model.settings, tokens, self.model.dtype, cache=cache)
        cast = cast_once(self.model.storage, slices, graph.needed(head.tensors))
        weights = DeviceWeights(device, self.model.storage, slices, cast=cast)
        chooser = Chooser(inputs["numbers"], self.stages)

        def body(step: tf.Tensor, _: tf.Tensor, record: tf.Tensor, state: dict) -> tuple:
            position, buffers = state["position"], dict(state["cache"])
            feeds = {"ids": state["token"][:, None], "positions": position[:, None]}
            feeds["lengths"] = position + tf.cast(state["left"] > 0, tf.int32)
            if masks:
                start = tf.where(tf.equal(state["token"], inputs["eos_id"]), position, state["start"])
                feeds |= {"starts": start[:, None], "origins": start[:, None]}
                state = state | {"start": start}
            hidden, *head_weights = graph.lower(
                device, feeds, weights, head.tensors, buffers, compiling.fuses(self.model, rows)
            )
            logits = self._logits(device, hidden[:, 0], *head_weights)
            token = chooser.choose(logits[:, : self.n_tokens], state["seen"], inputs["keys"], state["totals"])
            shown = tf.cast(tf.where(state["left"] > 0, token, -1), tf.float32)  # No id has over 24 bits.
            line = tf.concat([shown[:, None], chooser.scores(logits, token)], 1)
            record = tf.where(tf.equal(tf.range(STEPS_PER_CALL), step)[:, None], line[:, None], record)
            left = tf.where(tf.reduce_any(tf.equal(token[:, None], inputs["ends"]), 1), 0, state["left"] - 1)
            # A row that has ended reads its last token again and again, which leaves its cache as it is.
            state = state | {
                "token": tf.where(left > 0, token, state["token"]),
                "position": tf.where(left > 0, position + 1, position),
                "seen": chooser.with_seen(state["seen"], token),
                "totals": state["totals"] + 1,
                "left": left,
                "cache": buffers,
            }
            running = device.sum(tf.reduce_sum(tf.cast(left > 0, tf.float32)), axes)
            return step + 1, (step + 1 < inputs["steps"]) & (running > inputs["until"]), record, state

        start = 0, True, tf.fill([rows, STEPS_PER_CALL, 1 + SCORES], -1.0), inputs["state"]
        *_, record, state = jit.loop(lambda _, goes_on, *rest: goes_on, body, start)
        return device.gather(record, axes, 0), state

    def _length_of(self, cache: Mapping[str, tf.Tensor]) -> int:
        lengths = (x.shape[-2] for name, x in cache.items() if not name.endswith(STATE))
        return min(lengths, default=self.model.context)

    def _graph(self, device: Device, shape: Any, fed: Container[str]) -> tuple[ops.Graph, Tokens]:
        graph = self.model.graph()
        return graph, Tokens.of(graph, shape[0] * device.layout.parts("batch"), shape[1], fed)

    def _logits(
        self, device: Device, hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor | None = None
    ) -> tf.Tensor:
        logits = device.sum(compiling.times_table(self.model, hidden, table), device.layout.axes_of("embd"))
        logits = logits if bias is None else tf.cast(logits, tf.float32) + bias
        logits = soft_capped(logits, self.model.settings.logit_softcap)
        logits = device.gather(logits, device.layout.axes_of("vocab"), 1)
        return tf.cast(logits[:, : self.model.settings.vocab_size], tf.float32)
