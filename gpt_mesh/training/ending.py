"""How a run ends: finished already, saved, or diverged."""

import contextlib

from gpt_mesh.checkpoint import lookup, native, settings
from gpt_mesh.checkpoint.native.retention import set_aside
from gpt_mesh.checkpoint.source import DamagedError, Progress
from gpt_mesh.config import Config
from gpt_mesh.config.run import LENGTHS
from gpt_mesh.console import note
from gpt_mesh.errors import RunError
from gpt_mesh.inputs import Inputs
from gpt_mesh.training.state import TrainState, stops_early


def confirm_finished(inputs: Inputs, has_input_fn: bool) -> bool:
    """For a run with no steps left. Says so, unless its last checkpoint is damaged and must be made again."""
    config = inputs.config
    last = lookup.newest_in(config.model_path, config)
    progress = last.progress if last else Progress()
    if isinstance(last, native.Checkpoint):
        changes = settings.changed_settings(config, last, only_numeric=True)
        if not has_input_fn and progress.data_fingerprint not in (None, inputs.data.corpus.fingerprint):
            changes.append("other datasets")
        if changes:
            problem = (
                f"is finished at step {progress.step}, so this would change nothing: {', '.join(changes)}"
            )
            raise settings.another_run(config, problem)
        try:
            last.verify()
        except DamagedError:
            return False
    length = next((key for key in LENGTHS[1:] if config[key]), LENGTHS[0])
    key = "early_stopping" if stops_early(config, progress) else length
    note(
        f"{config.model_path} is at step {progress.step} already. To train on, raise {key}.{_kept(config, progress)}"
    )
    return True


def saved(config: Config, progress: Progress, is_out_of_time: bool) -> str:
    reason = ""
    if stops_early(config, progress):
        reason = f"Stopped early: {progress.evals_since_best} evaluations brought no lower held-out loss.\n"
    elif is_out_of_time:
        reason = f"Stopped in time for max_hours={config.run.max_hours:g}. The same command goes on.\n"
    return f"{reason}Step {progress.step} is saved in {config.model_path}.{_kept(config, progress)}"


def diverged(state: TrainState) -> RunError:
    """Moves aside the checkpoints whose weights gave bad losses, so that the run resumes from a healthy one."""
    model_path, health, start = state.config.model_path, state.health, state.model.inputs.progress
    since = health.step - health.bad_steps  # The first step whose weights gave a bad loss.
    before = f", after {health.bad_steps - 1} more bad steps" * (health.bad_steps > 1)
    # If the first step after a resume was bad, a new setting is likelier at fault than the checkpoint.
    is_unsure = 0 < since == start.step
    steps = native.checkpoint_steps(model_path)
    healthy = [step for step in steps if step < since + is_unsure]
    for step in steps[len(healthy) :] if state.mesh.devices.is_chief else []:
        set_aside(native.folder_of(model_path, step), "diverged")
    state.mesh.sum_over_processes(0)  # A launcher may kill all processes when the first one exits.
    place = "It has no healthy checkpoint, so it starts again."
    if healthy:
        place = f"It resumes from {native.folder_of(model_path, healthy[-1])}."
        place += " If its first step is bad again, remove that checkpoint too." * is_unsure
    place += " Checkpoints of the diverged steps are renamed *.diverged." * (healthy != steps)
    return RunError(
        f"Step {health.step}: {health.symptom}{before}, so the run has diverged. Run it again with a lower lr "
        f"(it was {health.lr:.3g}), more warmup_steps, gradient_clipping=1 or precision=float32. {place}"
    )


def _kept(config: Config, progress: Progress) -> str:
    last = native.folder_of(config.model_path, progress.step)
    if not native.is_complete(last):
        return ""
    with contextlib.suppress(DamagedError):
        if best := lookup.best_of(native.Checkpoint.open(last)):
            return f" Last: {last}. Best: {best.path}, with a held-out loss of {best.progress.eval_loss:.4f}."
    return f" Last: {last}."
