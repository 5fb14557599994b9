"""Writing a model in one of the formats."""

import dataclasses

from gpt_mesh.config.declare import one_of
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.export import hugging_face, output, peft, saved_model
from gpt_mesh.export.weights import Exported
from gpt_mesh.objectives import objective_of


def write(model: Exported, folder: str, format: str, dtype: str | None) -> None:
    if format != "saved_model":
        model.settings.require_causal(
            f"format {format}", "transformers would hide later tokens from it. Use the format saved_model."
        )
    if dtype is not None:
        if format != "hf":
            raise InputError(f"dtype: the format {format} is always float32. Drop the option.")
        model = dataclasses.replace(model, dtype=output.DTYPES[one_of("dtype", dtype, tuple(output.DTYPES))])
    if format == "peft":
        model.reading(lambda model: peft.write(model, folder))
    else:
        writer = hugging_face if format == "hf" else saved_model
        model.reading(lambda model: writer.write(model.merged(), folder))
    if (options := objective_of(model.settings).sampling) and model.settings.is_causal and model.writes:
        note(
            f"This model samples with {', '.join(options)}. The export has its logits, but samples their softmax."
        )
