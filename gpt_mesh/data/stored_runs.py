"""How earlier releases divided and packed data. Only the runs that they began need this."""

import dataclasses

import numpy as np

from gpt_mesh.data.formats.examples import ExampleFile
from gpt_mesh.data.formats.token_file import TokenFile
from gpt_mesh.data.prepare.holdout import LONG, SHORTEST_TAIL, Holdout, Seen
from gpt_mesh.data.prepare.split_names import SplitFiles, by_name
from gpt_mesh.data.sources.splitting import Division, Split, size_of
from gpt_mesh.data.stream import Stream
from gpt_mesh.documents.inputs import Input
from gpt_mesh.documents.reading import ReadOptions
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.pieces import Piece


class SplitByPlace(Split):
    """Records at even intervals, whatever their files are called."""

    def files(self, inputs: list[Input]) -> SplitFiles:
        return SplitFiles(inputs, [], [])

    def notes(self, inputs: list[Input]) -> list[str]:
        named = by_name(inputs)
        if self.only_held_out or not named.held_out:
            return []
        example = (named.unused or named.held_out)[0].path
        return [
            f"this run began by training on every split, even {example}, and goes on so. A new run would not."
        ]

    def records(self, keys: np.ndarray) -> tuple[np.ndarray, Division]:
        period = max(10, len(keys) // 2000)
        return (np.arange(1, len(keys) + 1) % period == 0) & self.holds_out, Division()

    def documents(
        self, inputs: list[Input], tokenizer: Tokenizer, reading: ReadOptions
    ) -> tuple[Holdout, Division]:
        return _EvenHoldout(min(0.1, (4 << 20) / size_of(inputs)) * self.holds_out), Division()


@dataclasses.dataclass(frozen=True)
class _EvenHoldout(Holdout):
    """Holds text out whenever the held-out part has fallen short of its fraction."""

    def tail(self, piece: Piece, seen: Seen, is_last: bool) -> int:
        length = len(piece.text)
        seen.characters, seen.count = seen.characters + length, seen.count + 1
        shortfall = round(seen.characters * self.fraction) - seen.held
        last_chance, is_short = is_last and not seen.held, piece.starts and piece.ends and length <= LONG
        is_due = shortfall >= seen.characters / seen.count / 2 or (last_chance and shortfall >= length)
        if is_short and is_due and seen.count > 1:
            return length
        if last_chance or (not is_short and shortfall >= SHORTEST_TAIL):
            return min(max(shortfall, 1), length - 1)
        return 0


class LegacyPairStream(Stream):
    """Pairs in one stream, each after an end-of-text."""

    def __init__(self, file: ExampleFile, n_ctx: int, eos_id: int) -> None:
        padding = np.full(n_ctx, ~eos_id, np.int32)
        parts, used = [padding[:1]], 0
        for example in np.split(np.concatenate(list(file.chunks())), file.starts[1:-1]):
            if used + len(example) > n_ctx:
                parts.append(padding[: -used % n_ctx])
                # The start of a long prompt is dropped, so that every sequence has something to learn.
                prompt = int((example < 0).sum())
                room = max(n_ctx - (len(example) - prompt), n_ctx // 2)
                used, example = 0, example[max(0, prompt - room) :]
            parts.append(example)
            used = (used + len(example)) % n_ctx
        ids = np.concatenate([*parts, padding[: -used % n_ctx]])
        packed = TokenFile(
            file.name, file.format, len(ids), lambda start, stop: ids[start:stop], "", file.max_id
        )
        super().__init__(file.name, [packed])
        self.checksum, self.unpadded_tokens = file.checksum, file.tokens

    def read(self, start: int, stop: int, n_vocab: int) -> np.ndarray:
        return self.files[0].read(start, stop)
