"""What one name in `datasets` turns out to be."""

import dataclasses
import functools
from collections.abc import Callable

from gpt_mesh.data.formats.token_file import TokenFile
from gpt_mesh.documents.inputs import Input
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer
from gpt_mesh.tokenizer.loading import GPT2_EOS_ID


class LazyTokenizer:
    """A tokenizer that is loaded, and perhaps downloaded, only when it is needed."""

    def __init__(self, load: Callable[[], Tokenizer], eos_id: int | None = None) -> None:
        self.get, self._eos_id = functools.cache(load), eos_id

    @classmethod
    def named(cls, spec: str) -> "LazyTokenizer":
        return cls(lambda: load_tokenizer(spec), GPT2_EOS_ID if spec == "gpt2" else None)

    def adapted(self, adapt: Callable[[Tokenizer], Tokenizer]) -> "LazyTokenizer":
        return LazyTokenizer(lambda: adapt(self.get()), self._eos_id)

    def eos_id(self) -> int:
        return self.get().eos_id if self._eos_id is None else self._eos_id


@dataclasses.dataclass
class Dataset:
    """`tokenizer` and `documents` are None where the data does not tell."""

    name: str
    train: list[TokenFile]
    held_out: list[TokenFile] = dataclasses.field(default_factory=list)
    tokenizer: LazyTokenizer | None = None
    documents: int | None = None
    notes: list[str] = dataclasses.field(default_factory=list)  # For whoever opens it to print.
    split: str = ""  # How its records were divided, for a resumed run to keep to.
    # Of documents: the files that are trained on whole, and those that are held out whole.
    texts: tuple[list[Input], list[Input]] = dataclasses.field(default_factory=lambda: ([], []))
