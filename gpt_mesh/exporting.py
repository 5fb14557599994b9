"""What an export is made from: the stored files, or the model on its mesh."""

from gpt_mesh.checkpoint import adapters, origins
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel
from gpt_mesh.checkpoint.source import Progress, Source
from gpt_mesh.checkpoint.vocabulary import Grown
from gpt_mesh.export.weights import Exported, reader_of
from gpt_mesh.inputs import Inputs
from gpt_mesh.loaded import Model, boundaries_of
from gpt_mesh.model.tuning import tuning_of


def exported(inputs: Inputs, weights: Model | Source, trained: Progress | None, writes: bool) -> Exported:
    """`trained` is the progress of a run that has changed the weights since they were stored."""
    config, source = inputs.config, inputs.source
    paths = [config.run.init_from] if config.run.init_from else []
    if source:
        # A resumed run's `init_from` may be relative to another folder, so it comes last unless it was typed.
        own = [*[source.path] * (not inputs.resumes), *origins.of(source)]
        paths = paths + own if "init_from" in config.typed else own + paths
    return Exported(
        config.model,
        reader_of(Grown.of(weights))
        if isinstance(weights, Source)
        else lambda name, _: weights.placed.whole(name),
        inputs.data.tokenizer_if_known(config.model.vocab_size),
        source.dtype if isinstance(source, HuggingFaceModel) and not trained else "F32",
        writes,
        adapters.stored_tuning(weights)
        if isinstance(weights, Source)
        else tuning_of(config.model, config.tuning),
        tuple(paths),
        weights if isinstance(weights, Source) else None,
        config.context,
        boundaries_of(inputs),
        trained or (source.progress if source else Progress()),
        (source.config if source and not trained else config).resolved,
    )
