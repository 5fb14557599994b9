"""The config reference, from the declarations: python docs/config_reference.py > docs/config.md"""

import dataclasses
import typing
from collections.abc import Iterable

from gpt_mesh.config import legacy
from gpt_mesh.config.architectures import ARCHITECTURES
from gpt_mesh.config.config import GROUPS
from gpt_mesh.config.declare import show
from gpt_mesh.config.layout import TENSORS

_OPENING = """\
# Config reference

<!-- Generated. After changing a setting, run: python docs/config_reference.py > docs/config.md -->

A config is one flat JSON object. On the command line, `key=value` replaces a key: the value is JSON where it
parses as JSON, and dots reach into nested keys. An unknown key is an error that names the nearest known one.
`null` leaves a key at its default, except that it turns `gradient_clipping` off.

Keys marked † give stored weights their meaning: a run cannot resume with another value, and under `init_from`
they come from that model, [with a few exceptions](pretrained.md#fine-tune).
"""
_KINDS: dict[object, str] = {bool: "true, false", int: "whole number", float: "number", str: "text"}
_LIMITS = {"least": "≥", "most": "≤", "below": "<"}


def reference() -> str:
    sections = {
        name.capitalize(): _table(
            ["Key", "Default", "Values", "Meaning"], map(_row, dataclasses.fields(group))
        )
        for name, group in GROUPS.items()
    }
    sections["Architectures"] = "`architecture` only changes these defaults.\n\n" + _table(
        ["Architecture", "Defaults"],
        (
            [f"`{name}`", _code(f"{key}={show(value)}" for key, value in defaults.items()) or "those above"]
            for name, defaults in ARCHITECTURES.items()
        ),
    )
    sections["Dimensions of a layout"] = (
        "One axis can split only one dimension of each of these.\n\n"
        + _table(["Tensor", "Dimensions"], ([tensor, _code(names)] for tensor, names in TENSORS.items()))
    )
    sections["gpt-neo's other keys"] = _table(
        ["Key", "What happens"],
        [
            *([f"`{old}`", f"Sets `{new}`."] for old, new in legacy.RENAMED.items()),
            *(
                [
                    f"`{key}`",
                    f"Accepted as {_code(map(show, values))}; else refused." if values else "Refused.",
                ]
                for key, values in legacy.ACCEPTED.items()
            ),
            [_code(legacy.DERIVED), "Dropped: gpt-neo derived them from its flags and dataset configs."],
        ],
    )
    return "\n".join([_OPENING, *(f"## {title}\n\n{text}" for title, text in sections.items())])


def _row(field: dataclasses.Field) -> list[str]:
    rules, kind = field.metadata, (typing.get_args(field.type) or [field.type])[0]
    limits = [f"{sign} {rules[name]}" for name, sign in _LIMITS.items() if rules[name] is not None]
    values = _code(rules["choices"]) or ("" if rules["parse"] else ", ".join([_KINDS[kind], *limits]))
    default = "" if field.default is None else f"`{show(field.default)}`"
    return [f"`{field.name}`" + " †" * rules["structural"], default, values, rules["help"]]


def _code(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in items)


def _table(titles: list[str], rows: Iterable[list[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


if __name__ == "__main__":
    import sys

    sys.stdout.buffer.write(reference().encode())
