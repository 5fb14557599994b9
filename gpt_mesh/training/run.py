"""Setting up a call of `train`: the plan, the folder, the data and the hooks."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence

from gpt_mesh.checkpoint import lookup, native
from gpt_mesh.checkpoint.native.writing import Saver
from gpt_mesh.config import size
from gpt_mesh.data import Batch, input_fn_batches
from gpt_mesh.errors import InputError
from gpt_mesh.held_out import InputFn
from gpt_mesh.hook import Hook
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.planning import advice
from gpt_mesh.planning.plan import make_plan
from gpt_mesh.session import Session
from gpt_mesh.training import ending, folder, summary
from gpt_mesh.training.hooks.best import stops_early
from gpt_mesh.training.hooks.deadline import Deadline
from gpt_mesh.training.hooks.health import Health
from gpt_mesh.training.hooks.standard import hooks_of
from gpt_mesh.training.lock import locked
from gpt_mesh.training.loop import Loop
from gpt_mesh.training.trainer import Trainer


class Run:
    """Keeps the compiled step from one call of `train` to the next."""

    def __init__(self, session: Session) -> None:
        config, hardware = session.inputs.training_config, session.machine.hardware
        if hardware.memory and config.mesh.check_memory:
            size.check_memory(config.model, hardware.memory * hardware.count)
        self._session, self._plan = session, make_plan(config, hardware)
        self._is_chief, self._has_started = session.machine.devices.is_chief, False
        if not self._plan.fits and session.config.mesh.check_memory:
            raise InputError(advice.misfit_message(self._plan))
        # Advice is for a new run only, since each alternative is another plan to make.
        if self._is_chief and not session.step and (faster := advice.speedup(self._plan)):
            session.say(advice.speedup_message(*faster))

    @contextlib.contextmanager
    def open(
        self, input_fn: InputFn | None, last_step: int, user_hooks: Sequence[Hook], started: float
    ) -> Iterator[Loop]:
        """Holds the folder, and yields a loop that is ready to run. `max_hours` counts from `started`."""
        session, config = self._session, self._session.config
        with contextlib.ExitStack() as held:
            if self._is_chief:
                held.enter_context(locked(config.model_path))
            held.enter_context(plain_errors())
            if not self._has_started:
                self._start()
            if input_fn is None:
                self._adopt_data()
            session.say(summary.describe(session, self._plan, input_fn is not None, last_step))
            if self._is_chief:
                folder.prepare(config, session.progress, session.inputs.train_steps)
            batches = held.enter_context(contextlib.closing(self._batches(input_fn)))
            held.callback(self._saver.wait)
            health, deadline = Health(session), Deadline(session, started, self.trainer.steps_per_call)
            hooks = [*hooks_of(session, self._plan, self._saver, last_step, health, user_hooks), deadline]
            loop = Loop(self.trainer, config, session.progress, batches, last_step, hooks)
            loop.is_over = lambda: health.has_diverged or stops_early(config, session.progress)
            loop.is_late = lambda: deadline.is_near
            yield loop
            if not loop.was_cut_short:
                health.judge_last_step()
            if health.has_diverged:
                raise ending.diverged(session, health)
        session.is_out_of_time = loop.was_cut_short and not loop.received
        if self._is_chief:
            session.say(ending.saved(config, session.progress, session.is_out_of_time))

    def _start(self) -> None:
        session, inputs = self._session, self._session.inputs
        if self._is_chief:
            folder.check(inputs)
        eos_id, tokenizer = inputs.masking_eos_id, inputs.known_tokenizer
        session.start_training(self._plan)
        self.trainer = Trainer(self._plan.graph, session.model.mesh, session.state, eos_id)
        frozen = [name for name in self._plan.graph.parameters if name not in self._plan.graph.trained]
        self._saver = Saver(
            session.model.mesh, session.state, session.config, tokenizer, frozen, session.resumed
        )
        if session.resumed and native.is_complete(session.resumed):
            self._recall_best(native.Checkpoint.open(session.resumed))
        if inputs.has_new_held_out:
            self._forget_best()
        self._has_started = True

    def _recall_best(self, resumed: native.Checkpoint) -> None:
        progress = self._session.progress
        if progress.best_step is None and (best := lookup.best_of(resumed)):  # An earlier release's run.
            progress.best_step, progress.best_loss = best.progress.step, best.progress.eval_loss

    def _forget_best(self) -> None:
        progress = self._session.progress
        if progress.best_step is not None:
            self._session.say(
                f"The held-out data is new, so step {progress.best_step} is no longer kept as the best."
            )
        progress.best_step, progress.best_loss, progress.evals_since_best = None, None, 0
        progress.eval_loss_before = None

    def _adopt_data(self) -> None:
        session, fingerprint = self._session, self._session.inputs.corpus.fingerprint
        if session.progress.data_fingerprint not in (None, fingerprint):
            path = session.config.model_path
            session.say(f"The training data is not what {path} was trained on. It is read from its start.")
            session.progress.position, session.progress.first_loss = 0, None
        session.progress.data_fingerprint = fingerprint
        session.progress.held_out_fingerprint = session.inputs.corpus.held_out_fingerprint

    def _batches(self, input_fn: InputFn | None) -> Generator[Batch, None, None]:
        config, rows = self._session.config, self.trainer.local_rows
        n_vocab, position = config.model.vocab_size, self._session.progress.position
        if input_fn is None:
            batches = self._session.inputs.corpus.batches(position, config.batch_size, rows, n_vocab=n_vocab)
        else:
            batches = input_fn_batches(
                input_fn(config), position, config.batch_size, rows, n_ctx=config.model.n_ctx, n_vocab=n_vocab
            )
        return _first_forever(batches) if config.data.overfit_batch else batches


def _first_forever(batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
    with contextlib.closing(batches):
        first = list(itertools.islice(batches, 1))
    yield from itertools.cycle(first)
