"""The hooks of a run, in their order."""

from collections.abc import Sequence

from gpt_mesh import files
from gpt_mesh.checkpoint.native.writing import Saver
from gpt_mesh.hook import Hook
from gpt_mesh.planning.plan import Plan
from gpt_mesh.session import Session
from gpt_mesh.training import history
from gpt_mesh.training.hooks import metrics_log, periodic, utilization
from gpt_mesh.training.hooks.best import Best
from gpt_mesh.training.hooks.display import Display
from gpt_mesh.training.hooks.events import EventFile
from gpt_mesh.training.hooks.health import Health
from gpt_mesh.training.hooks.metrics_log import MetricsLog
from gpt_mesh.training.hooks.plot import LossPlot
from gpt_mesh.training.hooks.profile import Profile
from gpt_mesh.training.hooks.saving import Save
from gpt_mesh.training.hooks.user import UserHooks
from gpt_mesh.training.hooks.wandb import WeightsAndBiases
from gpt_mesh.training.intervals import Intervals


def hooks_of(
    session: Session, plan: Plan, saver: Saver, last_step: int, health: Health, users: Sequence[Hook]
) -> list[Hook]:
    """Hooks that add metrics come before those that record them, and the log comes before a checkpoint."""
    config, every = session.config, Intervals.of(session.config)
    measuring = [*periodic.evaluations(session, every.evaluate, last_step), Best(session), health]
    log, recording = None, []
    if session.machine.devices.is_chief:
        if peak := utilization.peak_of(plan):
            measuring.append(utilization.Utilization(config.model, peak))
        log = MetricsLog(config.model_path, session.step)
        recording = [log, *_watchers(session, last_step)]
    recording += [
        Save(session, saver, last_step, health, log),
        periodic.Sample(session, every.sample, last_step),
    ]
    return [*measuring, UserHooks(users, recording)]


def _watchers(session: Session, last_step: int) -> list[Hook]:
    config, step = session.config, session.step
    folder, every = config.model_path, config.run.steps_per_checkpoint
    plot = LossPlot(folder, every)
    plot.recall(history.outline(files.join(folder, metrics_log.NAME), session.progress))
    hooks: list[Hook] = [
        Display(step, last_step),
        EventFile(folder, step, every),
        plot,
    ]
    if config.watching.wandb_project:
        hooks.append(WeightsAndBiases(config))
    if config.watching.profile_steps:
        hooks.append(
            Profile(folder, step, *config.watching.profile_steps, bool(session.machine.devices.replicas))
        )
    return hooks
