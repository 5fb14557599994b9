"""The one thread that uses the engine."""

import queue
import threading
import traceback
from collections.abc import Callable, Sequence

from gpt_mesh.console import note
from gpt_mesh.errors import RunError
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.sampling.engine import STREAMED_STEPS, Engine
from gpt_mesh.sampling.sample import Sample
from gpt_mesh.serving.errors import ApiError
from gpt_mesh.serving.replies import Choice, Json

Deliver = Callable[[Json | ApiError], object]


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[tuple[Sequence[Choice], Deliver] | None] = queue.SimpleQueue()
        self._running: dict[Sample, tuple[Choice, Deliver]] = {}
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    def submit(self, choices: Sequence[Choice], deliver: Deliver) -> None:
        """`deliver` is called on this thread, with what is new of a choice, or with the fault that ended all."""
        self._inbox.put((choices, deliver))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            while not (self._engine.is_busy and self._inbox.empty()):
                if (job := self._inbox.get()) is None:
                    return
                for choice in job[0]:
                    self._running[choice.sample] = choice, job[1]
                    self._engine.submit(choice.sample)
            try:
                self._step()
            except Exception as error:  # The server outlives a step that fails, such as for want of memory.
                is_known = isinstance(error, RunError)
                note(f"error: {error}" if is_known else traceback.format_exc())
                self._engine.clear()
                failure = ApiError(
                    500, str(error) if is_known else "Sampling failed. See the server's output."
                )
                while self._running:
                    self._running.popitem()[1][1](failure)

    def _step(self) -> None:
        with plain_errors():
            grown = self._engine.step(STREAMED_STEPS)
        for sample in grown:
            if not sample.is_cancelled:
                choice, deliver = self._running[sample]
                if news := choice.advance():
                    deliver(news)
                if not sample.remaining:
                    del self._running[sample]
        self._running = {sample: x for sample, x in self._running.items() if not sample.is_cancelled}
