"""`gpt-mesh compare`."""

import argparse
import os
from typing import Any

from gpt_mesh import files
from gpt_mesh.cli import arguments
from gpt_mesh.config import limits
from gpt_mesh.config.declare import show
from gpt_mesh.errors import InputError

_FORMATS = {
    "step": ",",
    "loss": ".4f",
    "best_eval_loss": ".4f",
    "best_step": ",",
    "tokens_per_second": ",.0f",
}


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder")
    parser.add_argument("--plot", metavar="FILE", help="also draw their losses in this SVG file")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from gpt_mesh.training import comparison
    from gpt_mesh.training.run_log import RunLog

    plot = None if args.plot is None else _checked_plot(os.path.expanduser(args.plot), comparison.MARK)
    # `runs/*` also names the picture of an earlier call, if that is in the same folder.
    names = [name for name in args.runs if not (plot and os.path.abspath(name) == os.path.abspath(plot))]
    runs = [comparison.Summary.of(name, RunLog.read(os.path.expanduser(name))) for name in names or args.runs]
    rows = comparison.rows_of(runs)
    if plot:
        labels = [f"{row['run']}: {_settings(row)}".removesuffix(": ") for row in rows]
        _write(plot, comparison.drawing(runs, labels))
    if args.json:
        for row in rows:
            arguments.print_result(row, as_json=True)
    else:
        print(_table(rows))


def _checked_plot(path: str, mark: str) -> str:
    if not path.lower().endswith(".svg"):
        raise InputError(f"--plot: the picture is SVG, so {show(path)} must end in .svg, such as sweep.svg.")
    if files.exists(path) and not (
        files.is_file(path) and mark.encode() in files.read_limited(path, limits.SETTINGS_BYTES)
    ):
        raise InputError(
            f"--plot: {path} is there, and compare did not draw it. Remove it, or name another file."
        )
    return path


def _write(path: str, svg: str) -> None:
    try:
        files.make_dirs(os.path.dirname(path) or ".")
        files.write_bytes(path, svg.encode())
    except OSError as error:
        raise InputError(
            f"--plot: {path} cannot be written ({error.strerror or error}). Name another file."
        ) from None


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [["run", *_FORMATS, "settings"]]
    for row in rows:
        cells = {key: _cell(row[key], form) for key, form in _FORMATS.items()}
        cells |= {"loss": "diverged"} if row["diverged"] else {}
        lines.append([row["run"], *cells.values(), _settings(row)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), settings]).rstrip()
        for name, *numbers, settings in lines
    )


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form if abs(value) < 1e12 else ".3g")


def _settings(row: dict[str, Any]) -> str:
    """As they would be typed."""
    return " ".join(
        f"{key}={value if isinstance(value, str) and value.isprintable() else show(value)}"
        for key, value in row["settings"].items()
    )
