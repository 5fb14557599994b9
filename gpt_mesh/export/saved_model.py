"""A SavedModel that plain TensorFlow loads: logits and generation, in float32, for any batch and length.

The model's graph has fixed shapes, so it is traced for one row at a few lengths, and loops do the rest.
"""

import functools
from collections.abc import Callable
from typing import Any

from gpt_mesh import ops
from gpt_mesh.config.layout import Layout
from gpt_mesh.export import output
from gpt_mesh.export.weights import Exported
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.collectives import XlaCollectives
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.programs import Devices, Mesh
from gpt_mesh.mesh.shim import tf
from gpt_mesh.model import Tokens, gpt, parameters_of
from gpt_mesh.ops.operation import STATE
from gpt_mesh.placement import PlacedModel, Storage
from gpt_mesh.placement.weights import DeviceWeights
from gpt_mesh.sampling.choose import Numbers, first_key_of
from gpt_mesh.sampling.decoder import STEPS_PER_CALL, Decoder
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.tokenizer.encoding import Encoder

_IDS = tf.TensorSpec([None, None], tf.int32, "ids")
_OPTIONS = {
    "max_new_tokens": tf.int32,
    "temperature": tf.float32,
    "top_k": tf.int32,
    "top_p": tf.float32,
    "repetition_penalty": tf.float32,
    "seed": tf.int64,
}
_SHORTEST = 64


def write(model: Exported, folder: str) -> None:
    if not model.writes:
        for name, parameter in parameters_of(model.settings).items():
            model.read(name, parameter.shape)
        return
    served, module = _Served(model), tf.Module()
    options = [tf.TensorSpec([], dtype, name) for name, dtype in _OPTIONS.items()]
    module.weights = served.weights
    module.logits = tf.function(served.logits, input_signature=[_IDS], autograph=False)
    named = tf.function(lambda ids: {"logits": module.logits(ids)}, input_signature=[_IDS], autograph=False)
    signatures = {"serving_default": named}
    if model.settings.is_causal:
        module.generate = tf.function(served.generate, input_signature=[_IDS, *options], autograph=False)
        signatures["generate"] = module.generate
    with output.staged(folder, "saved_model") as staging:
        try:
            tf.saved_model.save(
                module,
                staging,
                signatures,
                tf.saved_model.SaveOptions(experimental_custom_gradients=False),
            )
        except tf.errors.OpError as error:
            raise OSError(error.message) from None
        if model.tokenizer:
            model.tokenizer.save(staging)


class _Served:
    def __init__(self, exported: Exported) -> None:
        settings, tokenizer = exported.settings, exported.tokenizer
        mesh = Mesh(Devices("CPU", {0: "CPU:0"}, 1, jit.JitMode.OFF), Layout())
        model = PlacedModel(settings, mesh, Storage(mesh.layout), "float32", context=exported.context)
        self._model, self._boundaries = model, exported.boundaries
        for name, variable in model.weights.items():
            variable.load(exported.read(name, variable.sharding.shape).__getitem__)
        self.weights = {name: variable.slices[0] for name, variable in model.weights.items()}
        self._context, self._n_vocab = model.context, settings.vocab_size
        self._end_ids = tokenizer.end_ids if tokenizer else [-1]
        self._empty_prompt = Encoder(tokenizer).prompt("") if tokenizer else [0]
        self._n_tokens = min(tokenizer.n_vocab, self._n_vocab) if tokenizer else self._n_vocab
        self._decoder = Decoder(model, self._n_tokens, self._boundaries.restart_positions)
        self._widths = [_SHORTEST * 4**i for i in range(16) if _SHORTEST * 4**i < self._context] + [
            self._context
        ]

    def logits(self, ids: tf.Tensor) -> tf.Tensor:
        checks = [
            tf.debugging.assert_less_equal(tf.shape(ids)[1], self._context, "ids: longer than the context."),
            tf.debugging.assert_non_negative(ids, "ids: must not be negative."),
            tf.debugging.assert_less(ids, self._n_vocab, "ids: past the vocabulary."),
        ]

        def of_row(row: tf.Tensor) -> tf.Tensor:
            forward = functools.partial(self._forward, tf.size(row))
            logits = self._at_fixed_width(row, forward)[0, : tf.size(row), : self._n_vocab]
            return tf.ensure_shape(logits, [None, self._n_vocab])

        with jit.targeting(jit.JitMode.OFF), tf.control_dependencies(checks):
            return tf.map_fn(of_row, tf.identity(ids), fn_output_signature=tf.float32, parallel_iterations=1)

    def generate(
        self,
        ids: tf.Tensor,
        max_new_tokens: Any = SamplingOptions.max_new_tokens,
        temperature: Any = 1.0,
        top_k: Any = 0,
        top_p: Any = 1.0,
        repetition_penalty: Any = 1.0,
        seed: Any = 0,
    ) -> dict[str, tf.Tensor]:
        """Rows of prompts and of continuations are both filled up with -1."""
        numbers = tf.stack([Numbers(temperature, top_p, repetition_penalty, tf.cast(top_k, tf.float32))])
        checks = [
            tf.debugging.assert_less(ids, self._n_vocab, "ids: past the vocabulary."),
            tf.debugging.assert_non_negative(numbers, "The options must not be negative."),
            tf.debugging.assert_positive(repetition_penalty, "repetition_penalty: must be above 0."),
        ]

        def of_row(row: tf.Tensor) -> tf.Tensor:
            prompt = tf.boolean_mask(row, row >= 0)
            prompt = tf.cond(tf.size(prompt) > 0, lambda: prompt, lambda: tf.constant(self._empty_prompt))
            keys = first_key_of(seed, prompt)[None]
            new = self._continued(prompt, max_new_tokens, numbers, keys)
            before_end = tf.cumsum(tf.cast(self._is_end(new), tf.int32)) < 1
            return tf.pad(
                tf.where(before_end, new, -1), [(0, max_new_tokens - tf.size(new))], constant_values=-1
            )

        with jit.targeting(jit.JitMode.OFF), tf.control_dependencies(checks):
            new = tf.map_fn(of_row, tf.identity(ids), parallel_iterations=1, infer_shape=False)
        new = tf.ensure_shape(new, [None, None])
        return {"ids": new, "lengths": tf.reduce_sum(tf.cast(new >= 0, tf.int32), 1)}

    def _continued(
        self, prompt: tf.Tensor, count: tf.Tensor, numbers: tf.Tensor, keys: tf.Tensor
    ) -> tf.Tensor:
        """Two loops: the outer one reads the text afresh whenever the cache is full."""
        fed = {"numbers": numbers, "keys": keys, "ends": tf.constant([self._end_ids]), "until": 0.0}
        if (eos_id := self._boundaries.eos_id) is not None:
            fed["eos_id"] = tf.constant([eos_id])

        def goes_on(new: tf.Tensor) -> tf.Tensor:
            return (tf.size(new) < count) & ~tf.reduce_any(self._is_end(new))

        def room(state: dict) -> tf.Tensor:
            return self._context - state["position"][0]

        def extend(new: tf.Tensor, state: dict) -> tuple:
            steps = tf.reduce_min([STEPS_PER_CALL, room(state), count - tf.size(new)])
            record, state = self._decoder.extend(
                _device(), self.weights, fed | {"state": state, "steps": steps}
            )
            return tf.concat([new, tf.cast(record[0, :steps, 0], tf.int32)], 0), state

        def cache_of(position: tf.Tensor, ids: tf.Tensor) -> dict[str, tf.Tensor]:
            padding = [(0, 0), (0, 0), (0, self._context - ids.shape[1]), (0, 0)]
            feeds = {"ids": ids, "lengths": position, **self._columns(ids)}
            filled = self._decoder.prefill(_device(), self.weights, feeds)
            return {name: x if name.endswith(STATE) else tf.pad(x, padding) for name, x in filled.items()}

        def start(new: tf.Tensor) -> list[tf.Tensor]:
            text = tf.concat([prompt, new], 0)
            window = text[-self._context :]
            seen = (
                tf.scatter_nd(text[:, None], tf.ones_like(text), [self._n_vocab])[None, : self._n_tokens] > 0
            )
            state = {"token": window[-1][None], "position": tf.size(window)[None] - 1, "seen": seen}
            state |= {
                "totals": tf.size(text)[None],
                "left": (count - tf.size(new))[None],
                "cache": self._at_fixed_width(window, functools.partial(cache_of, state["position"])),
            }
            if eos_id is not None:
                state["start"] = self._starts(window)[-1][None]
            return tf.while_loop(
                lambda new, state: goes_on(new) & (room(state) > 0),
                extend,
                [new, state],
                [tf.TensorShape([None]), tf.nest.map_structure(lambda x: x.shape, state)],
            )[:1]

        return tf.while_loop(goes_on, start, [tf.zeros([0], tf.int32)], [tf.TensorShape([None])])[0]

    def _is_end(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(tf.equal(ids[:, None], self._end_ids), 1)

    def _columns(self, ids: tf.Tensor) -> dict[str, tf.Tensor]:
        """`Boundaries.columns_if_any` for one row, as TensorFlow ops."""
        if self._boundaries.eos_id is None:
            return {}
        starts = tf.reshape(self._starts(ids[0]), ids.shape)
        return {"starts": starts} | ({"origins": starts} if self._boundaries.restart_positions else {})

    def _starts(self, row: tf.Tensor) -> tf.Tensor:
        places, cls_id = tf.range(tf.size(row)), self._model.settings.mlm_cls_token_id
        begins = tf.equal(row, self._boundaries.eos_id)
        if cls_id is not None:  # It belongs to the document that follows it.
            begins &= tf.not_equal(places, 1) | tf.not_equal(row[0], cls_id)
        documents = tf.cumsum(tf.cast(begins, tf.int32))
        return tf.gather(tf.math.unsorted_segment_min(places, documents, tf.size(row) + 1), documents)

    def _at_fixed_width(self, row: tf.Tensor, function: Callable[[tf.Tensor], Any]) -> Any:
        def padded_to(width: int) -> Any:
            return function(tf.reshape(tf.pad(row, [(0, width - tf.size(row))]), [1, width]))

        index = tf.reduce_sum(tf.cast(tf.size(row) > tf.constant(self._widths), tf.int32))
        return tf.switch_case(index, [functools.partial(padded_to, width) for width in self._widths])

    def _forward(self, size: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        model, graph, device = self._model, self._model.graph(), _device()
        feeds = {"ids": ids, "positions": tf.range(ids.shape[1])[None], **self._columns(ids)}
        if not model.settings.is_causal:  # Padding is another document, which it does not see.
            feeds["starts"] = tf.where(feeds["positions"] < size, feeds.get("starts", 0), size)
        head, _ = gpt(graph, model.settings, Tokens.of(graph, 1, ids.shape[1], feeds), model.dtype)
        return graph.lower(
            device, feeds, DeviceWeights(device, model.storage, self.weights), [ops.logits(head)]
        )[0]


def _device() -> Device:
    """An exported model's single device, which never calls a collective."""
    return Device(Layout(), tf.constant(0), XlaCollectives(Layout()))
