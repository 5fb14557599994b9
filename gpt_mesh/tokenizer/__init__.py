"""Tokenizers: loading one, training one, and turning text into ids."""

from gpt_mesh.tokenizer.loading import load_tokenizer
from gpt_mesh.tokenizer.tokenizer import Tokenizer
