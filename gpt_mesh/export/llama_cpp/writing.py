"""The files: model.gguf, written a tensor at a time, and its Modelfile."""

import math
import os
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from gpt_mesh import files
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.export import output
from gpt_mesh.export.llama_cpp import architectures, vocabulary
from gpt_mesh.export.llama_cpp.modelfile import modelfile
from gpt_mesh.export.llama_cpp.tensors import Tensor, tensors_of
from gpt_mesh.export.weights import Exported
from gpt_mesh.sampling.options import SamplingOptions

WEIGHTS = "model.gguf"


def write(model: Exported, folder: str) -> None:
    settings, tokenizer = model.settings, model.tokenizer
    architecture, theirs = architectures.architecture_of(settings)
    if tokenizer is None:
        raise InputError("tokenizer: a GGUF file holds one, and this model names none. Set it.")
    n_tokens = min(tokenizer.n_vocab, settings.vocab_size)
    tokens, tensors = (
        vocabulary.keys_of(tokenizer, n_tokens),
        tensors_of(model, architecture, theirs, n_tokens),
    )
    if not model.writes:
        for tensor in tensors.values():
            tensor.read()
        return
    options, wanted = SamplingOptions.of({}, tokenizer.conventions.generation_config), Type[model.dtype]
    writer = gguf.GGUFWriter(None, architecture.name)
    writer.add_name(os.path.basename(os.path.abspath(folder)))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if wanted is Type.F32 else f"MOSTLY_{wanted.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_keys(writer, f"{architecture.name}.", architectures.keys_of(architecture, theirs))
    _add_keys(writer, "tokenizer.ggml.", tokens)
    if templates := tokenizer.conventions.chat_templates:
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
    _add_sampling(writer, options)
    types = {name: _type_of(name, tensor.shape, wanted) for name, tensor in tensors.items()}
    if wanted is not Type.F16 and Type.F16 in types.values():
        note(f"Matrices whose width is no multiple of 32 cannot be {wanted.name.lower()}, and are float16.")
    opening = tokenizer.decode(tokenizer.conventions.opening) * tokens["add_bos_token"]
    recipe = modelfile(WEIGHTS, tokenizer, options, settings.longest_text, opening)
    with output.staged(folder, "gguf") as staging:
        _write(writer, tensors, types, files.join(staging, WEIGHTS))
        files.write_bytes(files.join(staging, "Modelfile"), recipe.encode())


def _add_keys(writer: gguf.GGUFWriter, prefix: str, values: dict[str, Any]) -> None:
    for key, value in values.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(prefix + key, value, kind)


def _add_sampling(writer: gguf.GGUFWriter, options: SamplingOptions) -> None:
    """llama.cpp's own defaults would draw from fewer tokens than `sample` does."""
    writer.add_sampling_temp(options.temperature)
    writer.add_sampling_top_k(options.top_k or 0)
    writer.add_sampling_top_p(1.0 if options.top_p is None else options.top_p)
    writer.add_sampling_min_p(0.0)
    writer.add_sampling_penalty_repeat(options.repetition_penalty)
    if options.repetition_penalty != 1:
        writer.add_sampling_penalty_last_n(-1)


def _type_of(name: str, shape: tuple[int, ...], wanted: Type) -> Type:
    if len(shape) == 1 or any(part in name for part in ("position_embd", "ffn_gate_inp", "ssm_conv1d")):
        return Type.F32
    if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    # Four bits harm the head most, which the embedding often is too.
    return Type.Q8_0 if wanted is Type.Q4_0 and not name.startswith("blk.") else wanted


def _write(writer: gguf.GGUFWriter, tensors: dict[str, Tensor], types: dict[str, Type], path: str) -> None:
    for name, tensor in tensors.items():
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, types[name])
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), types[name])
    with tempfile.TemporaryDirectory() as local:  # The package writes only to a disk.
        target = os.path.join(local, WEIGHTS) if files.is_url(path) else path
        try:
            writer.write_header_to_file(Path(target))
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in tensors.items():
                writer.write_tensor_data(
                    gguf.quantize(np.ascontiguousarray(tensor.read(), np.float32), types[name])
                )
        finally:
            writer.close()
        if target != path:
            files.copy(target, path)
