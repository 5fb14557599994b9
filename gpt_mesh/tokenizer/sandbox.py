"""Rendering chat templates as transformers does, in a process with limits on its time and memory."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from gpt_mesh.config import limits
from gpt_mesh.documents.messages import Message
from gpt_mesh.errors import InputError, RunError

T = TypeVar("T")


class Job(NamedTuple):
    source: str
    messages: list[Message]
    tools: list[Any] | None
    # For each text that is wanted: how many of the messages it has, and whether a generation prompt follows.
    cuts: list[tuple[int, bool]]


# Work that needs renderings yields each job and is sent its texts, so that many tasks can share a request.
Task = Generator[Job, list[str], T]


class Refusal(InputError):
    """The template fails on these messages. It may take others."""

    def __init__(self, reason: str) -> None:
        super().__init__(_failed(reason))


def run(tasks: Sequence[Task[T]], tokens: dict[str, str]) -> list[T]:
    """Each task's result. `tokens` are `bos_token` and the like."""
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(tasks)))
    while answers:
        jobs = {}
        for index, answer in answers.items():
            task = tasks[index]
            try:
                jobs[index] = task.throw(Refusal(answer)) if isinstance(answer, str) else task.send(answer)
            except StopIteration as end:
                results[index] = end.value
        answers = dict(zip(jobs, WORKER.ask(list(jobs.values()), tokens), strict=True)) if jobs else {}
    return [results[index] for index in range(len(tasks))]


def _failed(reason: str) -> str:
    return (
        f"chat_template: the template failed ({reason}). "
        "Check the conversation, or set chat_template to another Jinja file."
    )


class _Worker:
    """The process that runs `template_worker.py`. It starts when it is first needed."""

    def __init__(self) -> None:
        self._process: Any = None
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def ask(self, jobs: list[Job], tokens: dict[str, str]) -> list[list[str] | str]:
        """For each job its texts, or why it has none."""
        sources = list(dict.fromkeys(job.source for job in jobs))
        header = {"sources": sources, "variables": tokens | {"documents": None}, "jobs": len(jobs)}
        lines = [header, *([sources.index(job.source), *job[1:]] for job in jobs)]
        request, is_answered = "\n".join([*map(json.dumps, lines), ""]), False
        with self._lock:
            try:
                process = self._process = self._process or self._start()
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(request)
                    process.stdin.flush()
                answers = [process.stdout.readline() for _ in jobs]
                if is_answered := answers[-1].endswith("\n"):
                    return list(map(json.loads, answers))
                reason = process.stderr.read().strip()
            finally:
                if not is_answered:  # Also after Ctrl-C, or the next request would get this one's answers.
                    self.stop()
        if reason.startswith("Timeout"):
            raise InputError(_failed(f"it did not finish in {limits.TEMPLATE_SECONDS} seconds"))
        if reason.endswith("MemoryError"):
            raise InputError(_failed("it takes too much memory"))
        raise RunError(f"chat_template: the process that renders it ended ({reason[-200:] or 'killed'}).")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def _start(self) -> Any:
        script = os.path.join(os.path.dirname(__file__), "template_worker.py")
        bounds = limits.TEMPLATE_SECONDS, limits.TEMPLATE_MEMORY_BYTES, limits.TEMPLATE_BYTES
        pipe = subprocess.PIPE
        return subprocess.Popen(
            [sys.executable, script, *map(str, bounds)], stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )


WORKER = _Worker()
