"""Rotary positions in a `config.json`: transformers 4 has a key for each number, and 5 has `rope_parameters`."""

from typing import Any

from gpt_mesh.config import ModelSettings
from gpt_mesh.config.config import FIELDS
from gpt_mesh.config.declare import checked, one_of, show
from gpt_mesh.config.rotary import ORIGINAL, parse_scaling
from gpt_mesh.errors import InputError

Values = dict[str, Any]

_BASE, _FRACTION = "rope_theta", "partial_rotary_factor"
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def read(stored: Values, base_key: str = _BASE, default_base: float = 1e4) -> Values:
    """For a family whose layers are all alike, and turn whole heads."""
    key, rope = _in_force(stored)
    if stored.get(ORIGINAL) is not None and _type_of(rope) in ("llama3", "yarn", "longrope"):
        rope = rope | {ORIGINAL: stored[ORIGINAL]}
    settings = _settings(key, rope, stored, base_key, default_base)
    if (other := _object(stored, "rope_parameters").get(_BASE)) not in (None, settings["rotary_base"]):
        raise InputError(
            f"rope_scaling: hides rope_parameters, whose {_BASE} is {show(other)}. Move its keys into that."
        )
    return settings


def write(settings: ModelSettings) -> Values:
    scaling = settings.structure()["rotary_scaling"]
    parameters = (scaling or {"rope_type": "default"}) | {_BASE: settings.rotary_base}
    older = {"rope_scaling": scaling} if scaling else {}
    return {_BASE: settings.rotary_base, "rope_parameters": parameters, **older}


def read_partial(stored: Values, default: float, older: str = _FRACTION, base_key: str = _BASE) -> Values:
    """For a family that turns a part of each head. For text, Qwen's sections for images all turn alike."""
    key, rope = _in_force(stored)
    name = _FRACTION if _FRACTION in rope else older
    fraction = checked(FIELDS["rotary_fraction"], rope.get(name, stored.get(name, default)), name)
    rope = {name: value for name, value in rope.items() if not name.startswith("mrope_")}
    whole = stored | {key: rope | {_FRACTION: 1}, _FRACTION: 1}
    return read(whole, base_key) | {"rotary_fraction": fraction}


def write_partial(settings: ModelSettings, older: str = _FRACTION) -> Values:
    stored = write(settings)
    stored["rope_parameters"][_FRACTION] = stored[older] = settings.rotary_fraction
    return stored


def read_neox(stored: Values) -> Values:
    return read_partial(stored, 0.25, "rotary_pct", "rotary_emb_base")


def write_neox(settings: ModelSettings) -> Values:
    stored = write_partial(settings, "rotary_pct")
    stored["rotary_emb_base"] = stored.pop(_BASE)
    return stored


def read_long(stored: Values) -> Values:
    """For Phi-3, whose only scaling is `longrope`, under three names. It opens with its frequencies for short texts."""
    key, rope = _in_force(stored)
    if one_of(f"{key}.rope_type", _type_of(rope), ("default", "longrope", "su", "yarn")) == "default":
        return read_partial(stored, 1.0)
    positions, original = (
        checked(FIELDS["n_positions"], stored.get(name, 4096), name)
        for name in ("max_position_embeddings", ORIGINAL)
    )
    rope = rope | {"rope_type": "longrope", "factor": rope.get("factor") or max(1, positions / original)}
    return read_partial(stored | {key: rope, ORIGINAL: original}, 1.0) | {"n_ctx": min(positions, original)}


def write_long(settings: ModelSettings) -> Values:
    stored = write_partial(settings)
    if scaling := stored.get("rope_scaling"):
        stored[ORIGINAL] = scaling.get(ORIGINAL, settings.positions)
        if (
            scaling["factor"] == settings.positions / stored[ORIGINAL]
        ):  # transformers 4 takes no other keys here.
            rest = {name: x for name, x in scaling.items() if name not in ("rope_type", "factor", ORIGINAL)}
            stored["rope_scaling"] = {"type": scaling["rope_type"], **rest}
    return stored


def read_by_layer(stored: Values) -> Values:
    """For Gemma 3, whose local layers have frequencies of their own."""
    by_layer, scaling = _object(stored, "rope_parameters"), _object(stored, "rope_scaling")
    if by_layer.keys() - {_GLOBAL, _LOCAL}:
        raise InputError(f"rope_parameters: must hold only {_GLOBAL} and {_LOCAL}, not {show(by_layer)}.")
    key = "rope_scaling" if scaling else f"rope_parameters.{_GLOBAL}"
    # transformers starts from the type `default`, which the older spelling `type` does not replace.
    rope = (_object(by_layer, _GLOBAL) or {"rope_type": "default"}) | scaling
    if _type_of(rope) == "default" != _type_of(scaling):
        raise InputError(f"rope_scaling: Gemma 3 reads rope_type, not type. Rename it in {show(scaling)}.")
    settings = _settings(key, rope, stored, _BASE, 1e6)
    local = _settings(
        f"rope_parameters.{_LOCAL}", _object(by_layer, _LOCAL), stored, "rope_local_base_freq", 1e4
    )
    if local["rotary_scaling"] and local != settings:
        raise InputError(f"rope_parameters.{_LOCAL}: can be scaled only if it equals {_GLOBAL}.")
    return settings | {"local_rotary_base": None if local["rotary_scaling"] else local["rotary_base"]}


def write_by_layer(settings: ModelSettings) -> Values:
    stored, base = write(settings), settings.local_rotary_base
    rope = stored["rope_parameters"]
    local = {"rope_type": "default", _BASE: base} if base else rope
    return stored | {"rope_parameters": {_GLOBAL: rope, _LOCAL: local}, "rope_local_base_freq": local[_BASE]}


def _in_force(stored: Values) -> tuple[str, Values]:
    key = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    return key, _object(stored, key)


def _settings(key: str, rope: Values, stored: Values, base_key: str, default_base: float) -> Values:
    if (fraction := rope.get(_FRACTION, stored.get(_FRACTION))) not in (None, 1):
        raise InputError(f"{_FRACTION}: {show(fraction)} is not supported in this model_type.")
    if _GLOBAL in rope or _LOCAL in rope:
        raise InputError(f"{key}: values for each type of layer are supported only in gemma3_text.")
    name = _BASE if _BASE in rope else base_key
    base = checked(FIELDS["rotary_base"], rope.get(_BASE, stored.get(base_key, default_base)), name)
    scaling = {name: value for name, value in rope.items() if name not in (_BASE, _FRACTION)}
    is_plain = _type_of(rope) == "default"
    return {"rotary_base": base, "rotary_scaling": None if is_plain else _given(key, scaling)}


def _given(key: str, scaling: Values) -> Values:
    """Checks it under its name in the file."""
    return {name: value for name, value in vars(parse_scaling(key, scaling)).items() if value is not None}


def _type_of(rope: Values) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _object(stored: Values, key: str) -> Values:
    if not isinstance(value := stored.get(key) or {}, dict):
        raise InputError(f"{key}: must be an object, not {show(value)}.")
    return value
