"""Many clients at once against `gpt-mesh serve`: the same replies as alone, memory, and throughput."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import openai

_TOPICS = ["the sea", "bread", "volcanoes", "chess", "bees", "the moon", "trains", "winter", "Rome", "sleep"]
_ASKS = ["Name one fact about {}.", "Write a poem about {}.", "Explain {} to a child.", "Is {} useful? Why?"]
_OPTIONS = {"temperature": 0.7, "seed": 1}
_LEAVING = 0.1  # The share of requests whose client hangs up.
# Runs in any release, which `--batches-from` names.
_BATCHES = """
import json, sys, time
from gpt_mesh import Estimator
model, requests, options = json.load(sys.stdin)
estimator = Estimator.load(model, precision="float32")
def run(some, most):
    return estimator.predict([x["messages"] for x in some], max_new_tokens=most, **options)
for is_timed in False, True:
    started, tokens = time.perf_counter(), 0
    for first in range(0, len(requests) if is_timed else 16, 16):
        some = requests[first : first + 16]
        results = run(some, max(x["max_tokens"] for x in some))
        tokens += sum(min(len(result["ids"]), x["max_tokens"]) for result, x in zip(results, some))
print(tokens / (time.perf_counter() - started))
"""


def requests_of(count: int) -> list[dict[str, Any]]:
    rng = random.Random(0)
    texts = (
        " ".join(rng.choice(_ASKS).format(x) for x in rng.sample(_TOPICS, rng.randint(1, 4)))
        for _ in range(count)
    )
    return [
        {"messages": [{"role": "user", "content": x}], "max_tokens": round(8 * 24 ** rng.random())}
        for x in texts
    ]


def megabytes(pid: int) -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // 1000


async def measure(args: argparse.Namespace, url: str, pid: int, requests: list[dict[str, Any]]) -> float:
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    rng, replies, counts = (
        random.Random(1),
        [set[str]() for _ in requests],
        {"whole": 0, "left": 0, "tokens": 0},
    )

    async def ask(request: dict[str, Any], leaves: bool = False) -> tuple[str, int] | None:
        extras = {"stream": True, "stream_options": {"include_usage": True}, **_OPTIONS}
        async with await client.chat.completions.create(model=args.model, **request, **extras) as stream:
            text = ""
            async for chunk in stream:
                if chunk.usage:
                    return text, chunk.usage.completion_tokens
                text += chunk.choices[0].delta.content or ""
                if leaves and text:
                    break
        return None

    async def keep_asking() -> None:
        while True:
            index = rng.randrange(len(requests))
            reply = await ask(requests[index], rng.random() < _LEAVING)
            counts["whole" if reply else "left"] += 1
            if reply:
                replies[index].add(reply[0])
                counts["tokens"] += reply[1]

    started, tasks = time.perf_counter(), [asyncio.ensure_future(keep_asking()) for _ in range(args.clients)]
    for _ in range(args.minutes):
        for failed in (await asyncio.wait(tasks, timeout=60, return_when=asyncio.FIRST_EXCEPTION))[0]:
            failed.result()
        print(f"{megabytes(pid):,} MB, {counts}", flush=True)
    rate = counts["tokens"] / (time.perf_counter() - started)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    wrong = [
        index for index, texts in enumerate(replies) if texts and texts != {(await ask(requests[index]))[0]}
    ]
    print(f"requests with a reply that differs from the one drawn alone: {wrong or 'none'}")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, default in {"--clients": 32, "--minutes": 10, "--requests": 48}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--batches-from", metavar="CHECKOUT", help="the code that answers in batches of 16")
    args = parser.parse_args()
    requests = requests_of(args.requests)
    command = [sys.executable, "-m", "gpt_mesh", "serve", args.model, "precision=float32", "--port", "0"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(server.terminate)
        rate = asyncio.run(
            measure(args, re.findall(r"http://\S+", server.stdout.readline())[0], server.pid, requests)
        )
    options = {"cwd": args.batches_from, "env": os.environ | {"TF_NUM_INTEROP_THREADS": "1"}, "text": True}
    job = json.dumps([args.model, requests, _OPTIONS])
    batched = float(subprocess.check_output([sys.executable, "-c", _BATCHES], input=job, **options))
    print(f"tokens a second: served {rate:.1f}, in batches {batched:.1f}; ratio {rate / batched:.2f}")


if __name__ == "__main__":
    main()
