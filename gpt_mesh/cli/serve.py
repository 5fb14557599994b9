"""`gpt-mesh serve`."""

import argparse
import importlib.util
import ipaddress
import os
import socket

from gpt_mesh.cli import arguments
from gpt_mesh.errors import InputError
from gpt_mesh.mesh.cluster import process_place

KEY = "GPT_MESH_API_KEY"


def add(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help=f"where to listen; all but loopback needs {KEY}")
    parser.add_argument("--port", type=int, default=8000, help="8000 by default; 0 takes a free one")


def run(args: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise InputError('serve: needs a web server. In the clone, run: pip install ".[serve]"')
    if process_place()[1] > 1:
        raise InputError("serve: runs in one process, on all of its devices. Start it without a launcher.")
    if not 0 <= args.port < 1 << 16:
        raise InputError(f"--port: must be from 0 to 65535, not {args.port}.")
    try:
        found = socket.getaddrinfo(args.host, args.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f'--host: "{args.host}" is no address ({error}). Use one of this machine.') from None
    family, *_, address = min(found)  # IPv4, if the name has both.
    key, is_loopback = os.environ.get(KEY, "").strip() or None, ipaddress.ip_address(address[0]).is_loopback
    if not (is_loopback or key):
        raise InputError(
            f"--host: others can reach {args.host}. Set {KEY} to a secret that clients must send."
        )
    inputs = arguments.open_model(args)
    inputs.config.model.require_causal("serve", "Use `gpt-mesh sample` to fill masks.")
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(
            f"--port: cannot listen on {args.host}:{args.port} ({os.strerror(error.errno or 0)}). Choose another "
            "--port or --host."
        ) from None
    with listener:
        model = arguments.estimator_of(inputs).model
        from gpt_mesh.serving.server import serve

        serve(model, args.model.rstrip("/"), listener, is_loopback, key)
