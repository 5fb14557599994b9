"""Times the way from conversations and pairs to ids, against transformers on the same tokenizer.

    python benchmarks/chats.py [--records 20000] [--tokenizer NAME] [--template FILE] [--text FILE]

The messages are cut from --text, or else from the docstrings of Python's own library. A ratio is our time over
theirs. CPU time includes the process that renders the template, which starts anew for each row.
"""

import argparse
import ast
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.documents.reading import Tally
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer, sandbox, templates
from gpt_mesh.tokenizer.examples import encode_examples

WORDS_PER_MESSAGE = 40
BATCH = 256


def docstrings() -> str:
    trees = (ast.parse(path.read_bytes()) for path in sorted(Path(os.__file__).parent.glob("*.py")))
    nodes = itertools.chain.from_iterable(map(ast.walk, trees))
    documented = ast.Module | ast.ClassDef | ast.FunctionDef
    return "\n".join(ast.get_docstring(node) or "" for node in nodes if isinstance(node, documented))


def texts_of(text: str) -> Iterator[str]:
    words, random = text.split(), np.random.default_rng(0)
    while True:
        start = random.integers(len(words) - WORDS_PER_MESSAGE)
        yield " ".join(words[start : start + WORDS_PER_MESSAGE])


def chats_of(texts: Iterator[str], count: int, length: int) -> list[Conversation]:
    roles = ["user", "assistant"] * (length // 2)
    return [Conversation([{"role": role, "content": next(texts)} for role in roles]) for _ in range(count)]


def timed(work: Callable[[], object]) -> np.ndarray:
    """Seconds of the clock and of the CPUs."""

    def now() -> np.ndarray:
        sandbox.WORKER.stop()  # A child's time is known once it has ended.
        return np.array([time.perf_counter(), sum(os.times()[:4])])

    start = now()
    work()
    return now() - start


def count_ids(records: list, tokenizer: Tokenizer) -> int:
    encoded = encode_examples(((record, "") for record in records), tokenizer, Tally())
    return sum(len(example) for one in encoded for example in one.examples)


def compare(name: str, records: list, ours: Tokenizer, theirs: transformers.PreTrainedTokenizerBase) -> None:
    if isinstance(records[0], Pair):
        inputs, encode = ["".join(pair) for pair in records], theirs
    else:
        inputs, encode = [one.messages for one in records], theirs.apply_chat_template
    ids = []
    own = timed(lambda: ids.append(count_ids(records, ours)))
    single = timed(lambda: sum(1 for one in inputs if encode(one)))
    batched = timed(lambda: sum(1 for at in range(0, len(inputs), BATCH) if encode(inputs[at : at + BATCH])))
    ratios = "".join(f"{ratio:8.2f}" for ratio in (*own / single, *own / batched))
    print(f"{name:22}{ids[0]:12,}{own[0]:8.2f}{own[1]:8.2f}{own[1] / ids[0] * 1e9:9.0f}{ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--records", type=int, default=20_000, help="how many, in the largest rows")
    parser.add_argument("--tokenizer", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", help="a Jinja file, in place of the tokenizer's own")
    parser.add_argument("--text", help="a text file to cut messages from")
    args = parser.parse_args()
    ours = load_tokenizer(args.tokenizer)
    ours = templates.with_template(ours, args.template) if args.template else ours
    with tempfile.TemporaryDirectory() as folder:
        ours.save(folder)
        theirs = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=None)
    texts = texts_of(Path(args.text).read_text() if args.text else docstrings())
    print(f"{'':59}{'one at a time':>16}{f'{BATCH} at a time':>16}")
    print(f"{'':22}{'ids':>12}{'s':>8}{'CPU s':>8}{'ns/id':>9}" + f"{'clock':>8}{'CPU':>8}" * 2)
    for count in 1000, args.records:
        compare(f"{count:,} x 4 messages", chats_of(texts, count, 4), ours, theirs)
    for length in 64, 128, 256:
        count = max(1, args.records // 200)  # One alone is too quick to time.
        compare(f"{count:,} x {length} messages", chats_of(texts, count, length), ours, theirs)
    pairs = [Pair(next(texts) + "\n", next(texts)) for _ in range(args.records)]
    compare(f"{args.records:,} pairs", pairs, ours, theirs)


if __name__ == "__main__":
    main()
