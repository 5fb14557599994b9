"""Models as Hugging Face stores them."""

from gpt_mesh.checkpoint.hugging_face.model import (
    CONFIG,
    INDEX,
    WEIGHTS,
    HuggingFaceModel,
    is_model,
    open_model,
)
