"""Setting up a call of `train`: the plan, the folder, the data and the hooks."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from gpt_mesh import files
from gpt_mesh.checkpoint.native.writing import Originals, Saver
from gpt_mesh.config import size
from gpt_mesh.data.batches import Batches, input_fn_batches
from gpt_mesh.errors import InputError
from gpt_mesh.evaluating import InputFn
from gpt_mesh.hook import Hook
from gpt_mesh.host import runtime
from gpt_mesh.inputs import Inputs
from gpt_mesh.loaded import boundaries_of
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.planning import advice
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import make_plan
from gpt_mesh.planning.precision import with_safe_precision
from gpt_mesh.training import ending, folder, history, preflight, summary
from gpt_mesh.training.grouped import Grouped
from gpt_mesh.training.hooks import metrics_log, utilization
from gpt_mesh.training.hooks.deadline import Deadline
from gpt_mesh.training.hooks.display import Display
from gpt_mesh.training.hooks.events import EventFile
from gpt_mesh.training.hooks.observer import Observer
from gpt_mesh.training.hooks.periodic import Evaluate, PrintSample
from gpt_mesh.training.hooks.plot import LossPlot
from gpt_mesh.training.hooks.profile import Profile
from gpt_mesh.training.hooks.saving import Save
from gpt_mesh.training.hooks.user import UserHooks
from gpt_mesh.training.hooks.wandb import WeightsAndBiases
from gpt_mesh.training.lock import locked
from gpt_mesh.training.loop import Loop
from gpt_mesh.training.state import TrainState


class Run:
    """Keeps the state and the compiled step from one call of `train` to the next."""

    def __init__(self, inputs: Inputs) -> None:
        self._machine = machine = Machine(inputs.config)
        self.inputs = inputs = with_safe_precision(inputs, machine, trains=True)
        config, hardware = preflight.step_config(inputs), machine.hardware
        if hardware.memory and config.mesh.check_memory:
            size.check_memory(
                config.model,
                hardware.memory * hardware.count,
                bool(config.run.init_from or config.tuning.frozen_bits),
            )
        self._plan, self._is_chief = make_plan(config, hardware), machine.devices.is_chief
        if not self._plan.fits and config.mesh.check_memory:
            raise InputError(advice.misfit_message(self._plan))
        # Advice is for a new run only, since each alternative is another plan to make.
        if self._is_chief and not inputs.progress.step and (faster := advice.speedup(self._plan)):
            machine.devices.note(advice.speedup_message(*faster))
        self.state: TrainState | None = None  # Once the run holds its folder.
        self.evaluations: dict[str, dict[str, Any]] = {}  # The latest result of each task.

    @contextlib.contextmanager
    def open(
        self, input_fn: InputFn | None, last_step: int, user_hooks: Sequence[Hook], started: float
    ) -> Iterator[Loop]:
        """Holds the folder, and yields a loop that is ready to run. `max_hours` counts from `started`."""
        inputs, config = self.inputs, self.inputs.config
        with contextlib.ExitStack() as held:
            if self._is_chief:
                held.enter_context(locked(config.model_path))
            held.enter_context(plain_errors())
            self.state = state = self.state or self._start()
            if input_fn is None:
                state.adopt_data(inputs.data.corpus)
            state.note(
                summary.describe(inputs, self._plan, input_fn is not None, state.progress.step, last_step)
            )
            if self._is_chief:
                folder.prepare(config, state.progress, self._plan.config.run.train_steps)
            grouped = [Grouped(state, inputs.data.corpus)] if config.model.declaration.has_groups else []
            batches = grouped[0].batches() if grouped else self._batches(state, input_fn)
            held.callback(batches.close)
            held.callback(self._saver.wait)
            hooks = [*grouped, *self._evaluations(state, last_step), Save(state, self._saver, last_step)]
            hooks += [*(self._watchers(state, last_step) if self._is_chief else []), Deadline(state, started)]
            if config.run.steps_per_sample:
                hooks.append(PrintSample(state.model, config.run.steps_per_sample, last_step))
            yield (loop := Loop(state, batches, last_step, hooks, UserHooks(user_hooks)))
            if state.health.has_diverged(is_last=not loop.was_cut_short):
                raise ending.diverged(state)
        if self._is_chief:
            state.note(ending.saved(config, state.progress, loop.was_cut_short and not loop.received))

    def _start(self) -> TrainState:
        inputs, graph = self.inputs, self._plan.graph
        if self._is_chief:
            folder.check(inputs)
        tokenizer = inputs.data.tokenizer_if_known()
        state = TrainState(inputs, self._machine, self._plan, boundaries_of(inputs))
        held = {name: x for name, x in state.variables.items() if name not in graph.quantized}
        frozen, placed = (
            [name for name in graph.parameters if name in held and name not in graph.trained],
            state.model.placed,
        )
        shapes = {name: packing.shape for name, packing in placed.packings.items()}
        originals = Originals(shapes, placed.original) if shapes else None
        resumed = state.resumed.path if state.resumed else None
        self._saver = Saver(
            state.mesh, held, inputs.config, tokenizer, frozen, resumed, self._has_room, originals
        )
        if preflight.has_new_held_out(inputs):
            state.forget_best()
        return state

    @property
    def _has_room(self) -> bool:
        """Whether the host's memory holds a snapshot of all that trains."""
        graph, count = self._plan.graph, self._machine.devices.count
        shardings = [*(graph.weights[name] for name in graph.trained), *graph.slots.values()]
        if self._machine.devices.is_cpu:
            return (
                count * (self._plan.estimate.memory + sum(x.slice_bytes for x in shardings))
                < 0.8 * runtime.host_memory()
            )
        return 4 * sum(4 * math.prod(x.shape) for x in shardings) < runtime.host_memory()

    def _batches(self, state: TrainState, input_fn: InputFn | None) -> Batches:
        config, rows, position = state.config, state.trainer.local_rows, state.progress.position
        n_vocab, shapes = (
            config.model.vocab_size,
            self._plan.graph.objective.declared.shapes(config.model.n_ctx),
        )
        if input_fn is None:
            batches = self.inputs.data.corpus.batches(position, config.batch_size, rows, n_vocab=n_vocab)
        else:
            batches = input_fn_batches(input_fn(config), shapes, n_vocab, position, config.batch_size, rows)
        return _first_forever(batches) if config.data.overfit_batch else batches

    def _evaluations(self, state: TrainState, last_step: int) -> list[Observer]:
        run, model = state.config.run, state.model
        # Tasks that were asked for are never left out: with no interval they run at the last step.
        hooks = [
            Evaluate(model, task, run.eval_interval or last_step, last_step, self.evaluations)
            for task in run.benchmarks
        ]
        has_loss = run.eval_steps and run.eval_interval and self.inputs.data.has_held_out
        declared = model.scorer.objective.declared
        if has_loss and not declared.has_groups and (columns := declared.columns):
            state.note(f"The held-out data has no {', '.join(columns)}, so it is not evaluated.")
        elif has_loss:
            hooks.insert(0, Evaluate(model, "loss", run.eval_interval, last_step, self.evaluations))
            if run.init_from and not state.progress.step:
                state.begin_at((result := hooks[0].run(0))["loss"])
                shown = declared.headline or "loss"
                state.note(f"step 0/{last_step} | eval_{shown} {result[shown]:.4f}")
        elif run.eval_steps and run.steps_per_eval and not hooks:
            state.note(
                "There is no held-out data, so steps_per_eval has nothing to evaluate. Set eval_datasets."
            )
        return [*hooks]

    def _watchers(self, state: TrainState, last_step: int) -> list[Observer]:
        config, step, watching = state.config, state.progress.step, state.config.watching
        path, every = config.model_path, config.run.steps_per_checkpoint
        plot = LossPlot(path, every)
        plot.recall(history.outline(files.join(path, metrics_log.NAME), state.progress))
        hooks: list[Observer] = [Display(step, last_step), EventFile(path, step, every), plot]
        if (peak := utilization.peak_of(self._plan)) and not config.model.declaration.has_groups:
            hooks.append(utilization.Utilization(config.model, peak))
        if watching.wandb_project:
            hooks.append(WeightsAndBiases(config))
        if watching.profile_steps:
            hooks.append(Profile(path, step, *watching.profile_steps, bool(state.mesh.devices.replicas)))
        return hooks


def _first_forever(batches: Batches) -> Batches:
    with contextlib.closing(batches):
        first = list(itertools.islice(batches, 1))
    yield from itertools.cycle(first)
