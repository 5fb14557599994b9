"""Choosing a chat template."""

import json
import os

from gpt_mesh import files
from gpt_mesh.config import limits
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.conventions import DEFAULT, TOOL_USE
from gpt_mesh.tokenizer.tokenizer import Tokenizer

CHATML = "chatml"
_CHATML = (
    "{% for message in messages %}"
    "{% if tools or message['tool_calls'] %}{{ raise_exception('ChatML has no form for tools') }}{% endif %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + END + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def with_template(tokenizer: Tokenizer, spec: str) -> Tokenizer:
    """The tokenizer with the template that the key `chat_template` names."""
    source = _chatml(tokenizer) if spec.lower() == CHATML else _read(os.path.expanduser(spec))
    settings = tokenizer.conventions.tokenizer_config | {"chat_template": source}
    return tokenizer.with_conventions(tokenizer_config=settings)


def source_for(tokenizer: Tokenizer, has_tools: bool) -> str:
    """The template that transformers would choose."""
    named = tokenizer.conventions.chat_templates
    source = named.get(TOOL_USE if has_tools and TOOL_USE in named else DEFAULT)
    if source is None:
        problem = f'none named "{DEFAULT}"' if named else "none"
        raise InputError(
            f"chat_template: the tokenizer {tokenizer.name} has {problem}, and a conversation needs one. "
            "Add chat_template=chatml, or give the path of a Jinja file."
        )
    return source


def _chatml(tokenizer: Tokenizer) -> str:
    """A turn must end with one id, so a vocabulary without <|im_end|> uses its end-of-text."""
    end = "'<|im_end|>'" if "<|im_end|>" in tokenizer.special_tokens.values() else "eos_token"
    opening = tokenizer.decode(tokenizer.conventions.opening)
    return ("{{ " + json.dumps(opening, ensure_ascii=False) + " }}") * bool(opening) + _CHATML.replace(
        "END", end
    )


def _read(path: str) -> str:
    if not files.exists(path) or files.is_dir(path):
        raise InputError(
            f'chat_template: "{path:.200}" is not a file. Give the path of a Jinja file, or chatml.'
        )
    content = files.read_limited(path, limits.TEMPLATE_BYTES)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"chat_template: {path} is not UTF-8 text. Save it as that.") from None
