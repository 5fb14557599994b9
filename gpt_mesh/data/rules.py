"""The ways in which data is read, divided and packed. A run of an earlier release keeps its own."""

from collections.abc import Callable

from gpt_mesh.data.formats.examples import ExampleFile
from gpt_mesh.data.packing import ExampleStream, Packing
from gpt_mesh.data.sources.splitting import Split
from gpt_mesh.data.stream import Stream
from gpt_mesh.documents.reading import ReadOptions


class Rules:
    split: type[Split] = Split
    splits_by_content = True  # Otherwise the held-out data is also one source.

    def reading(self, options: ReadOptions) -> ReadOptions:
        return options

    def stream(self, file: ExampleFile, n_ctx: int, packing: Packing, eos_id: Callable[[], int]) -> Stream:
        return ExampleStream(file, n_ctx, packing)
