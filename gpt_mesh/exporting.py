"""What an export is made from: the stored files, or the model on its mesh."""

from gpt_mesh.checkpoint import adapters, native
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel
from gpt_mesh.export.weights import Exported, reader_of
from gpt_mesh.model.tuning import tuning_of
from gpt_mesh.session import Session


def exported(session: Session, writes: bool) -> Exported:
    config, source = session.config, session.inputs.source
    origin = config.run.init_from
    if source and session.reads_from_files:
        read, tuning = reader_of(source), adapters.stored_tuning(source)
        origin = source.settings.get("init_from") if isinstance(source, native.Checkpoint) else source.path
    else:
        read, tuning = (lambda name, _: session.model.whole(name)), tuning_of(config.model, config.tuning)
    dtype = source.dtype if isinstance(source, HuggingFaceModel) and not session.is_training else "F32"
    return Exported(config.model, read, session.inputs.likely_tokenizer, dtype, writes, tuning, origin)
