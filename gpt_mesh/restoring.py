"""Giving a placed model its weights. This is the only place where they are restored or initialized."""

from gpt_mesh.checkpoint import adapters, lookup
from gpt_mesh.checkpoint.source import DamagedError, Source
from gpt_mesh.console import note
from gpt_mesh.errors import RunError
from gpt_mesh.inputs import Inputs
from gpt_mesh.mesh.programs import Mesh, State
from gpt_mesh.model.adapters import PARTS
from gpt_mesh.placement import PlacedModel


def fill(model: PlacedModel, slots: State, inputs: Inputs) -> Source | None:
    """Restores the weights and `slots`, or initializes the weights. Returns the stored model that was used."""
    source = inputs.source and adapters.for_tuning(inputs.source, model.storage.tuning)
    # Adapters that the source lacks start afresh.
    fresh = [
        name
        for name, p in model.parameters.items()
        if not source or (name.endswith(PARTS) and not source.has(p.names[0]))
    ]
    if fresh:
        model.initialize(inputs.config.run.seed, fresh)
    if inputs.source is None:
        return None
    stored = {name: variable for name, variable in model.weights.items() if name not in fresh}
    run_folder = inputs.config.model_path if inputs.resumes else None
    return restore(model, {**stored, **slots}, inputs.source, run_folder)


def restore(model: PlacedModel, state: State, source: Source, run_folder: str | None) -> Source:
    """Loads the variables, from an earlier checkpoint in `run_folder` if this one is damaged. Returns which."""

    def load(current: Source) -> Source:
        read = model.oriented(adapters.for_tuning(current, model.storage.tuning).read)
        for name, variable in state.items():
            variable.restore(name, read)
        return current

    while True:
        damage = None
        try:
            used = source.reading(load)
        except DamagedError as error:
            damage = error
        if not model.mesh.sum_over_processes(damage is not None)[0]:
            _check_agreement(model.mesh, used)
            return used
        damage = damage or DamagedError(f"{source.path}: is damaged; another host could not read its slices.")
        earlier = lookup.newest_in(run_folder, before=source.path) if run_folder else None
        if earlier is None or earlier.path == source.path:
            raise damage
        note(f"{damage} Using the checkpoint before it.")
        source = earlier


def _check_agreement(mesh: Mesh, used: Source) -> None:
    """Each process chooses a run's newest checkpoint for itself."""
    parts = list(divmod(used.progress.step, 1 << 16))  # float32 holds each exactly.
    chiefs = mesh.sum_over_processes(*(part * mesh.devices.is_chief for part in parts))
    if mesh.sum_over_processes(parts != chiefs)[0]:
        raise RunError(
            f"{used.path}: the hosts read different checkpoints of this run, which saved meanwhile. Run the "
            "command again."
        )
