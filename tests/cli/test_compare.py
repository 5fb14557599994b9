import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import ROOT, command, metrics_of

from gpt_mesh import files


def write_run(folder, losses, held_out=(), **settings):
    files.make_dirs(folder)
    record = {"version": 1, "config": {"model_path": folder, "lr": 0.1, "seed": 0} | settings}
    files.write_bytes(f"{folder}/run.json", json.dumps(record).encode())
    lines = [
        {"step": step, "loss": loss, "tokens_per_second": step**2} for step, loss in enumerate(losses, 1)
    ]
    for step, loss in dict(held_out).items():
        lines[step - 1]["eval_loss"] = loss
    files.write_bytes(f"{folder}/metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines).encode())
    return folder


def compare(capsys, *arguments):
    status, out, err = command(capsys, "compare", *arguments, "--json")
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()], err


def curves_in(path):
    lines = ElementTree.parse(path).iterfind("{*}polyline")
    return {x.get("id"): [tuple(map(float, p.split(","))) for p in x.get("points").split()] for x in lines}


def test_each_run_gets_its_last_and_best_loss_and_the_settings_that_differ(capsys):
    write_run("a", [5, 4, 3], {1: 4.5, 2: 3.5, 3: 3.75}, shuffle=True)
    write_run("ram://compared/b", [5, 2], lr=0.2)  # From a release without `shuffle`.
    a, b = compare(capsys, "a", "ram://compared/b")[0]
    fields = "step", "loss", "best_eval_loss", "best_step", "tokens_per_second", "settings"
    assert [a[key] for key in fields] == [3, 3, 3.5, 2, 4, {"lr": 0.1}]
    assert [b[key] for key in fields] == [2, 2, None, None, 2.5, {"lr": 0.2}]
    table = command(capsys, "compare", "a", "ram://compared/b")[1].splitlines()
    assert table[1].split() == ["a", "3", "3.0000", "3.5000", "2", "4", "lr=0.1"]


def test_real_runs_are_compared_without_tensorflow(one_device):
    folders = [str(ROOT / "tests/released/v1/run"), one_device.run().config.model_path]
    script = (
        "import sys; sys.modules['tensorflow'] = None; from gpt_mesh.cli.main import main; main(sys.argv[1:])"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, "compare", *folders, "--json", "--plot", Path("a.svg").absolute()],
        cwd=ROOT,
    )
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["loss"] for row in rows] == [metrics_of(folder, "loss")[-1] for folder in folders]
    assert [row["settings"]["n_ctx"] for row in rows] == [8, 16]
    assert not {"model_path", "deterministic", "lora_rank"} & rows[0]["settings"].keys()


def test_steps_that_were_taken_again_count_as_they_were_last_taken(capsys):
    write_run("a", [5, 4, 3, 2], {1: 6, 2: 1, 4: 0.5})
    with open("a/metrics.jsonl", "a") as log:
        log.write('{"step": 2, "loss": 4.5}\n{"step": 3.0, "loss": 3.5, "eval_loss": 5}\n')
    (row,), _ = compare(capsys, "a")
    assert [row[key] for key in ("step", "loss", "best_eval_loss", "best_step")] == [3, 3.5, 5, 3]


def test_unfinished_diverged_and_damaged_runs_keep_their_rows(capsys):
    write_run("new", [], lr=0.2)
    Path("new/metrics.jsonl").unlink()
    write_run("diverged", [5, 1e38, None], {1: 5, 3: None})
    write_run("damaged", [5, 4, 3])
    Path("damaged/run.json").write_text("{")
    lines = Path("damaged/metrics.jsonl").read_bytes().splitlines(keepends=True)
    junk = [b"\0\xff\n", b"[" * 9999 + b"\n", b'{"step": 1%s, "loss": 1}\n' % (b"0" * 400)]
    Path("damaged/metrics.jsonl").write_bytes(b"".join([lines[0], *junk, lines[1], lines[2][:20]]))
    rows, err = compare(capsys, "new", "diverged", "damaged", "--plot", "a.svg")
    assert [
        [row[key] for key in ("step", "loss", "best_eval_loss", "diverged", "settings")] for row in rows
    ] == [
        [0, None, None, False, {"lr": 0.2}],
        [3, None, 5, True, {"lr": 0.1}],
        [2, 4, None, False, {}],
    ]
    assert "damaged/run.json" in err and "line 2 is left out, and so are 3 more" in err
    (_, high), (_, low) = curves_in("a.svg")["training-2"]
    assert low - high > 50  # The run that blew up has not flattened this one.


def test_the_picture_has_every_run_on_the_same_axes_and_stays_small(capsys):
    write_run("runs/long", [4 - step / 25_000 for step in range(50_000)], {50_000: 3})
    write_run("runs/<&>", [3])
    compare(capsys, "runs/long", "--plot", "runs/all.svg")
    compare(capsys, "runs/long", "runs/<&>", "runs/all.svg", "--plot", "runs/all.svg")
    curves = curves_in("runs/all.svg")
    (start, top), (end, bottom) = curves["training-0"][0], curves["training-0"][-1]
    assert curves["held-out-0"] == [pytest.approx((end, (top + bottom) / 2), abs=1)]
    assert curves["training-1"] == [pytest.approx((start, (top + bottom) / 2), abs=1)]
    assert Path("runs/all.svg").stat().st_size < 20_000
    assert "runs/<&>" in ElementTree.parse("runs/all.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing: is no folder"),
        (["."], "has no run.json"),
        (["a", "--plot", "a.png"], "must end in .svg"),
        (["a", "--plot", "mine.svg"], "compare did not draw it"),
        (["a", "--plot", "mine.svg/a.svg"], "cannot be written"),
    ],
)
def test_a_mistake_is_named_and_overwrites_nothing(capsys, arguments, message):
    write_run("a", [5])
    Path("mine.svg").write_text("<svg/>")
    status, out, err = command(capsys, "compare", *arguments)
    assert (status, out, Path("mine.svg").read_text()) == (2, "", "<svg/>") and message in err
