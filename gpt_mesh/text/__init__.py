"""Text: reading documents, cleaning them, and tokenizers."""

from gpt_mesh.text.tokenizer import Tokenizer
from gpt_mesh.text.tokenizer_loading import load_tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]
