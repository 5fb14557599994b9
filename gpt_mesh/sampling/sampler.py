"""The host's side of sampling: batching prompts, calling the decoder, and going on past the context."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpt_mesh.console import note
from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.mesh.programs import Function, Programs
from gpt_mesh.placement import PlacedModel, packing
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.placement.packing import Text
from gpt_mesh.sampling.cache import fill
from gpt_mesh.sampling.choose import Numbers, Stages, key_of
from gpt_mesh.sampling.decoder import STEPS_PER_CALL, Decoder
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.prompts import EncodedPrompt, Prompt, Prompts
from gpt_mesh.sampling.sample import Sample

_STREAMED_STEPS = 4
# Prompts up to this length get a program of their own, since padding to 64 costs several steps.
_SHORT_PROMPT = 16

# Gets a sample's index in the results, and its next piece of text.
Listener = Callable[[int, str], None]


class Sampler:
    """Every process passes the same prompts, and gets all results."""

    def __init__(self, model: PlacedModel, prompts: Prompts, batch_size: int, boundaries: Boundaries) -> None:
        self._model, self._prompts, self._batch_size = model, prompts, batch_size
        n_tokens = min(prompts.tokenizer.n_vocab, model.settings.vocab_size)
        self._decoder = Decoder(model, n_tokens, boundaries.restart_positions)
        self._boundaries, self._programs = boundaries, Programs()
        self._on_cpu = model.mesh.devices.jit_mode is JitMode.KERNELS

    def generate(
        self, prompts: Sequence[Prompt], options: SamplingOptions, listener: Listener | None = None
    ) -> list[dict[str, Any]]:
        samples = [
            Sample(prompt, key_of(options.seed or 0, index, prompt.ids), self._prompts.tokenizer, options)
            for prompt in map(self._encoded, prompts)
            for index in range(options.num_samples)
        ]
        size, layout = min(self._batch_size, len(samples)) or 1, self._model.mesh.layout
        rows = min(self._rounded_up(layout.share(size)), layout.share(self._batch_size))
        steps = _STREAMED_STEPS if listener else STEPS_PER_CALL
        # Prompts of like length share a batch, since each row is as long as the longest.
        order = sorted(range(len(samples)), key=lambda index: len(samples[index].prompt.ids))
        for first in range(0, len(samples), size):
            indices = sorted(order[first : first + size])
            for tokens in self._draw([samples[index] for index in indices], options, rows, steps):
                for index, drawn in zip(indices, tokens, strict=False):
                    samples[index].append(drawn)
                    if listener and (text := samples[index].fresh_text()):
                        listener(index, text)
        return [sample.result() for sample in samples]

    def _encoded(self, prompt: Prompt) -> EncodedPrompt:
        encoded, context = self._prompts.of(prompt), self._model.context
        if len(ids := encoded.ids) > context:
            note(f"The prompt has {len(ids):,} tokens and the context {context:,}, so only its end is used.")
        return encoded

    def _draw(
        self, batch: list[Sample], options: SamplingOptions, rows: int, steps_per_call: int
    ) -> Iterator[np.ndarray]:
        """Yields tokens [rows, steps] until the samples, to which the caller appends them, have all ended."""
        context, numbers = self._model.context, np.array(Numbers.of(options), np.float32)
        longest = max(len(sample.prompt.ids) for sample in batch) + options.max_new_tokens - 1
        length = min(context, max(64, self._rounded_up(longest)))
        states: list[dict[str, Any]] = []
        decoder = self._decoder
        if self._model.mesh.devices.jit_mode is JitMode.WHOLE:
            decoder = dataclasses.replace(decoder, stages=Stages.of(Numbers(*numbers.tolist())))
        while active := [sample for sample in batch if sample.remaining]:
            # A text that outgrows the context is read afresh for each token, since all its positions move.
            room = context + 1 - max(len(sample.all_ids) for sample in active)
            if not states or room <= 0:
                states.clear()
                states += self._first_states(batch, rows, length)
            steps = min(steps_per_call, max(room, 1), max(sample.remaining for sample in active))
            fed = {"steps": np.array(steps, np.int32), "numbers": numbers}
            outputs = self._run(decoder.extend, [fed | {"state": state} for state in states], decoder.stages)
            drawn, states = outputs[0][0], [state for _, state in outputs]
            del outputs  # They hold the cache, which must be freed before another is made.
            yield drawn.numpy()[:, :steps]

    def _rounded_up(self, size: int) -> int:
        """To a power of two, since each size is another program. A CPU traces quickly, and also takes 3/4 of one."""
        power = 1 << max(size - 1, 0).bit_length()
        return power * 3 // 4 if self._on_cpu and power > 2 and size <= power * 3 // 4 else power

    def _first_states(self, batch: list[Sample], rows: int, length: int) -> list[dict[str, Any]]:
        """What `Decoder.extend` starts from, on each local device."""
        windows = [sample.all_ids[-self._model.context :] for sample in batch]
        seen = np.zeros((len(batch), self._decoder.n_tokens), bool)
        for row, sample in enumerate(batch):
            seen[row, [id_ for id_ in sample.all_ids if id_ < seen.shape[1]]] = True
        columns = {
            "token": np.array([window[-1] for window in windows], np.int32),
            "position": np.array([len(window) - 1 for window in windows], np.int32),
            "totals": np.array([len(sample.all_ids) for sample in batch], np.int32),
            "keys": np.array([sample.key for sample in batch], np.int32),
            "seen": seen,
        }
        # As in training, a conversation is one text, even if its turns end with end-of-text.
        rules = [Boundaries() if sample.prompt.is_conversation else self._boundaries for sample in batch]
        pairs = list(zip(windows, rules, strict=True))
        if self._boundaries.eos_id is not None:
            columns["eos_id"] = np.array(
                [-1 if rule.eos_id is None else rule.eos_id for rule in rules], np.int32
            )
            columns["start"] = np.array(
                [rule.columns(np.array([ids]))["starts"][0, -1] for ids, rule in pairs]
            )
        caches = self._caches([Text(tuple(ids[:-1]), rule) for ids, rule in pairs], rows, length)
        states = self._model.shard_batch(columns, rows)
        return [state | {"cache": cache} for state, cache in zip(states, caches, strict=True)]

    def _caches(self, texts: list[Text], rows: int, length: int) -> list[dict]:
        """Each local device reads the texts of its rows. They are packed, and equal ones are read once."""
        model, layout = self._model, self._model.mesh.layout
        shares = [texts[part * rows : (part + 1) * rows] for part in range(layout.parts("batch"))]
        distinct = [[text for text in dict.fromkeys(share) if text.ids] for share in shares]
        width = model.padded_length(
            max(packing.ROW_TOKENS * self._on_cpu, *(len(text.ids) for text in texts))
        )
        packs = [packing.pack([len(text.ids) for text in share], width) for share in distinct]
        # A CPU takes a few rows at a time, which needs less memory and fewer shapes. An accelerator takes all.
        count = min(rows, max(1, packing.ROW_TOKENS // width)) if self._on_cpu else rows
        caches: list[dict] = []
        for first in range(0, max(1, *map(len, packs)), count):
            taken = [pack[first : first + count] for pack in packs]
            used = max(map(packing.used, itertools.chain(*taken)), default=1)
            width = (
                _SHORT_PROMPT if used <= _SHORT_PROMPT and model.context > 64 else model.padded_length(used)
            )
            parts = [layout.index(number, model.storage.batch_axes) for number in model.mesh.local]
            feeds = [packing.feeds_of(taken[part], distinct[part], (count, width)) for part in parts]
            inputs = [
                {
                    "packed": packed,
                    "sources": _sources(shares[part], distinct[part], taken[part], width, rows, length),
                }
                for part, packed in zip(parts, self._run(self._decoder.prefill, feeds), strict=True)
            ]
            for mine, cache in zip(inputs, caches, strict=False):
                mine["cache"] = cache
            caches = self._run(fill, inputs)
        return caches

    def _run(self, function: Function, inputs: list, stages: Stages | None = None) -> list[Any]:
        model = self._model
        # Each device keeps whole sequences, since one token cannot be split.
        layout = model.mesh.layout.without("sequence", "memory_length")
        state = {} if function is fill else model.weights
        return self._programs.run(
            (function.__name__, stages), inputs, lambda: model.mesh.program(function, state, layout)
        )


def _sources(
    texts: list[Text], distinct: list[Text], packed: list[packing.Row], width: int, rows: int, length: int
) -> np.ndarray:
    """For `fill`: which of the packed tokens each place of the cache takes."""
    firsts = {distinct[x.text]: index * width + x.start for index, row in enumerate(packed) for x in row}
    sources = np.full((rows, length), -1, np.int32)
    for row, text in enumerate(texts):
        if text in firsts:
            sources[row, : len(text.ids)] = firsts[text] + np.arange(len(text.ids))
    return sources
