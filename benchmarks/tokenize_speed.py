"""Times `gpt-mesh tokenize` beside the bare encoder that it uses, and beside a tiktoken script.

    python benchmarks/tokenize_speed.py [--corpus FILE.jsonl] [--megabytes 200] [--rounds 1] [--no-bare]

Without --corpus, the text is the source code and documentation of the installed Python packages.
Each contender runs in a process of its own, on all usable cores. tiktoken runs only if it is installed,
and its ids are then compared with ours.
"""

import argparse
import hashlib
import importlib.util
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

DOCUMENT_CHARACTERS = 5000  # About the mean of web text.
BATCH_DOCUMENTS = 1024


def write_corpus(path: Path, megabytes: int) -> None:
    installed = Path(sysconfig.get_path("purelib")).rglob("*")
    sources = [source for source in installed if source.suffix in (".py", ".h", ".md", ".rst")]
    size = 0
    with path.open("w", encoding="utf-8") as file:
        for source in sorted(filter(Path.is_file, sources)):
            text = source.read_text("utf-8", "replace")
            for start in range(0, len(text), DOCUMENT_CHARACTERS):
                document = text[start : start + DOCUMENT_CHARACTERS]
                file.write(json.dumps({"text": document}) + "\n")
                size += len(document.encode())
                if size >= megabytes * 1e6:
                    return
    print(f"Only {size / 1e6:.0f} MB of text is installed.", file=sys.stderr)


def documents(corpus: str) -> Iterator[str]:
    with open(corpus, encoding="utf-8") as file:
        yield from (json.loads(line)["text"] for line in file)


def bare_encoder(corpus: str, folder: str) -> tuple[float, int]:
    """Only the calls to the encoder are timed: no reading, no conversion of the ids, no writing."""
    import tokenizers

    from gpt_mesh.tokenizer import load_tokenizer

    encoder = tokenizers.Tokenizer.from_str(load_tokenizer("gpt2").to_json())
    encoder.encode_special_tokens = True
    texts, tokens = list(documents(corpus)), 0
    started = time.perf_counter()
    for start in range(0, len(texts), BATCH_DOCUMENTS):
        batch = encoder.encode_batch_fast(texts[start : start + BATCH_DOCUMENTS], add_special_tokens=False)
        tokens += sum(map(len, batch))
    return time.perf_counter() - started, tokens + len(texts)


def gpt_mesh_tokenize(corpus: str, folder: str) -> tuple[float, int]:
    """The whole command, with its imports."""
    started = time.perf_counter()
    from gpt_mesh.cli import data

    parser = argparse.ArgumentParser()
    data.add_tokenize(parser)
    data.run_tokenize(parser.parse_args([corpus, "--output-dir", folder]))
    return time.perf_counter() - started, json.loads(Path(folder, "dataset.json").read_text())["tokens"]


def tiktoken_script(corpus: str, folder: str) -> tuple[float, int]:
    """What nanoGPT's and llm.c's users run: a pool of processes, and bare uint16 into one file."""
    import tiktoken
    import tiktoken_ext.openai_public

    from gpt_mesh.tokenizer import load_tokenizer

    # GPT-2's vocabulary from the hub, so that tiktoken needs no download of its own.
    byte_of = json.loads(load_tokenizer("bytes").to_json())["model"]["vocab"]
    vocab = json.loads(load_tokenizer("gpt2").to_json())["model"]["vocab"]
    ranks = {bytes(map(byte_of.get, token)): id_ for token, id_ in vocab.items() if id_ < 50256}
    global _ENCODING
    pattern = tiktoken_ext.openai_public.r50k_pat_str
    _ENCODING = tiktoken.Encoding("gpt2", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    started, tokens = time.perf_counter(), 0
    pool = multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)))
    with pool, Path(folder, "train.bin").open("wb") as file:
        for ids in pool.imap(_tiktoken_ids, documents(corpus), chunksize=16):
            tokens += file.write(ids) // 2
    return time.perf_counter() - started, tokens


def _tiktoken_ids(text: str) -> bytes:
    import numpy as np

    return np.array([*_ENCODING.encode_ordinary(text), 50256], np.uint16).tobytes()


CONTENDERS = {
    contender.__name__: contender for contender in (bare_encoder, gpt_mesh_tokenize, tiktoken_script)
}


def ids_checksum(name: str, folder: str) -> str | None:
    """Of the ids that a contender wrote, as uint16."""
    from gpt_mesh.data import iter_ids

    if name == "bare_encoder":
        return None
    checksum = hashlib.sha256()
    for ids in iter_ids(os.path.join(folder, "train.bin") if name == "tiktoken_script" else folder):
        checksum.update(ids.astype("<u2").tobytes())
    return checksum.hexdigest()


def peak_megabytes() -> float:
    """An upper bound: this process's peak, and the largest worker's for every core."""
    own, worker = (
        resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return (own + worker * len(os.sched_getaffinity(0))) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--corpus", help="JSON Lines with the key `text`")
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=1, help="the best round counts")
    parser.add_argument("--no-bare", action="store_true", help="leave out the bare encoder, which is slow")
    parser.add_argument("--only", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.only:
            seconds, tokens = CONTENDERS[args.only](args.corpus, folder)
            busy = sum(os.times()[:4])
            print(json.dumps([seconds, tokens, peak_megabytes(), busy, ids_checksum(args.only, folder)]))
            return
        corpus = args.corpus or os.path.join(folder, "corpus.jsonl")
        if not args.corpus:
            write_corpus(Path(corpus), args.megabytes)
        absent = {"tiktoken_script": not importlib.util.find_spec("tiktoken"), "bare_encoder": args.no_bare}
        names = [name for name in CONTENDERS if not absent.get(name)]
        results: dict[str, list] = {name: [] for name in names}
        for name in names * args.rounds:
            output = subprocess.check_output([sys.executable, __file__, "--only", name, "--corpus", corpus])
            results[name].append(json.loads(output.splitlines()[-1]))
        megabytes = sum(len(text.encode()) for text in documents(corpus)) / 1e6
    print(f"{megabytes:.0f} MB of text, {len(os.sched_getaffinity(0))} cores")
    print(f"{'':20}{'tokens':>14}{'seconds':>9}{'MB/s':>7}{'of ours':>9}{'peak MB':>9}{'processor s':>13}")
    for name in names:
        seconds, tokens, peak, busy, _ = min(results[name])
        speed = f"{seconds:>9.1f}{megabytes / seconds:>7.1f}{min(results['gpt_mesh_tokenize'])[0] / seconds:>9.0%}"
        print(f"{name:20}{tokens:>14,}{speed}{peak:>9.0f}{busy:>13.1f}")
    if "tiktoken_script" in names:
        if results["tiktoken_script"][0][-1] != results["gpt_mesh_tokenize"][0][-1]:
            sys.exit("Our ids differ from tiktoken's.")
        print("Our ids are tiktoken's.")


if __name__ == "__main__":
    main()
