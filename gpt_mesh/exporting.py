"""What an export is made from: the stored files, or the model on its mesh."""

import dataclasses

from gpt_mesh.checkpoint import adapters, origins
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel
from gpt_mesh.export.weights import Exported, reader_of
from gpt_mesh.model.tuning import tuning_of
from gpt_mesh.session import Session


def exported(session: Session, writes: bool) -> Exported:
    config, source = session.config, session.inputs.source
    paths = [config.run.init_from] if config.run.init_from else []
    if source:
        # A resumed run's `init_from` may be relative to another folder, so it comes last unless it was typed.
        own = [*[source.path] * (not session.inputs.resumes), *origins.of(source)]
        paths = paths + own if "init_from" in config.typed else own + paths
    model = Exported(
        config.model,
        lambda name, _: session.model.whole(name),
        session.inputs.likely_tokenizer,
        source.dtype if isinstance(source, HuggingFaceModel) and not session.is_training else "F32",
        writes,
        tuning_of(config.model, config.tuning),
        tuple(paths),
        context=config.context,
        boundaries=session.boundaries,
    )
    if source and session.reads_from_files:
        return dataclasses.replace(
            model, read=reader_of(source), tuning=adapters.stored_tuning(source), source=source
        )
    return model
