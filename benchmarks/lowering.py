"""Timing a GPU's step on a machine that has JAX but no TensorFlow: lower it on one, and run it on the other."""

import argparse
import json
import sys
import zipfile
from pathlib import Path

from cases import PEERS, shapes, training_case
from rounds import Contender, interleave, print_table

from gpt_mesh import Config
from gpt_mesh.config.reading import parse_overrides

VERSION = 1


def lower(args: argparse.Namespace) -> None:
    """Writes one H100's training step in bfloat16 to the --lowered file; --set changes keys."""
    from gpt_mesh.planning.compile import lowered
    from gpt_mesh.planning.hardware import named_hardware
    from gpt_mesh.planning.plan import make_plan

    if Path(args.lowered[0]).exists():
        sys.exit(f"{args.lowered[0]}: exists already. Remove it, or give --lowered another name.")
    case = training_case(args, "bfloat16", shapes(args)[0])
    sizes = {"train_batch_size": case["batch"], "n_ctx": case["n_ctx"], "n_vocab": case["n_vocab"]}
    config = Config.load(args.config, **sizes, precision="bfloat16", **parse_overrides(args.set))
    hlo, variables, inputs = lowered(make_plan(config, named_hardware("h100")))
    variables = {name: spec.shape.as_list() for name, spec in variables.items()}
    case["deterministic"] = config.mesh.deterministic
    with zipfile.ZipFile(args.lowered[0], "x", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("step.hlo", hlo)
        described = {"version": VERSION, "case": case, "variables": variables, "inputs": sorted(inputs)}
        archive.writestr("step.json", json.dumps(described))


def replay(args: argparse.Namespace) -> None:
    """Runs the --lowered files on a GPU with JAX, beside the peers for the first one."""
    ours = []
    for path in map(Path, args.lowered):
        with zipfile.ZipFile(path) as archive:
            described = json.loads(archive.read("step.json"))
        if described["version"] != VERSION:
            sys.exit(f"{path}: is of another version. Write it again with `compare.py lower`.")
        case = described["case"] | {"lowered": str(path.resolve()), "steps": args.steps or 10}
        ours.append(Contender(path.stem, "lowered.py", case))
    case = ours[0].case
    peers = [Contender(name, worker, case | extra) for name, worker, extra in map(PEERS.get, args.peers)]
    interleave(ours + peers, args.rounds)
    print_table(f"{case['config']}, batch {case['batch']}x{case['n_ctx']}, bfloat16", ours + peers)
