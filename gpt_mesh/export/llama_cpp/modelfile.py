"""Ollama's Modelfile. Its template is in Go's language, so it is put together from what ours writes."""

import json
import re

from gpt_mesh.console import note
from gpt_mesh.documents.conversations import Conversation
from gpt_mesh.errors import InputError
from gpt_mesh.export.llama_cpp.vocabulary import end_ids
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.encoding import Encoder

_MARK = "MARK7c1f"


def modelfile(
    weights: str, tokenizer: Tokenizer, options: SamplingOptions, context: int, opening: str
) -> str:
    """`opening` is the token that llama.cpp puts before a prompt by itself."""
    template = _template(tokenizer, opening) if tokenizer.conventions.chat_template else "{{ .Prompt }}"
    if template is None:
        note("The chat template has no form in Go's language, so the Modelfile leaves it to Ollama.")
    # Ollama's own defaults would change the replies.
    parameters = {
        "temperature": options.temperature,
        "top_k": options.top_k or 0,
        "top_p": 1.0 if options.top_p is None else options.top_p,
        "repeat_penalty": options.repetition_penalty,
        "repeat_last_n": -1,
        "num_ctx": min(context, 8192),
    }
    stops = [*(tokenizer.decode([id_]) for id_ in end_ids(tokenizer)), *options.stop]
    lines = [f"FROM ./{weights}", *[f'TEMPLATE """{template}"""'] * bool(template)]
    lines += [f"PARAMETER {key} {value}" for key, value in parameters.items()]
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops if stop and '"' not in stop]
    return "\n".join(lines) + "\n"


def _template(tokenizer: Tokenizer, opening: str) -> str | None:
    """None unless what stands between the messages depends on their roles alone."""
    encoder = Encoder(tokenizer)

    def gaps(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _MARK} for role in roles]
        return encoder.chat_text(Conversation(messages)).removeprefix(opening).split(_MARK)

    try:
        start, asked, answered, end = gaps("user", "assistant", "user")
        before, after, *rest = gaps("system", *["user", "assistant"] * 2, "user")
        if rest != [asked, answered, asked, answered, end] or gaps("user") != [start, end]:
            return None
    except (InputError, ValueError):
        return None

    def text(gap: str) -> str:
        return "{{ " + json.dumps(gap, ensure_ascii=False) + " }}"

    pieces = [
        "{{ if .System }}"
        + text(before)
        + "{{ .System }}"
        + text(after)
        + "{{ else }}"
        + text(start)
        + "{{ end }}",
        "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}'
        + text(end)
        + "{{ else }}"
        + text(asked)
        + "{{ end }}",
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + text(answered) + "{{ end }}",
        "{{ end }}{{ end }}",
    ]
    return "\n".join([pieces[0], *(re.sub("^{{", "{{-", piece) for piece in pieces[1:])])
