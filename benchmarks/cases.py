"""What the contenders are asked to do."""

import argparse
import os
import sys
from typing import Any

from gpt_mesh import Config

PEERS = {
    "eager": ("PyTorch eager", "pytorch.py", {"compiled": False, "plain": False}),
    "compiled": ("PyTorch compiled", "pytorch.py", {"compiled": True, "plain": False}),
    "plain": ("PyTorch compiled, plain", "pytorch.py", {"compiled": True, "plain": True}),
    "jax": ("JAX", "plain_jax.py", {}),
}
GPT_MESH = [sys.executable, "-m", "gpt_mesh"]


def shapes(args: argparse.Namespace) -> list[str]:
    return args.shape or ["12x64" if args.config.startswith("tiny") else "4x256"]


def training_case(args: argparse.Namespace, precision: str, shape: str, **overrides: Any) -> dict[str, Any]:
    sizes = {key: overrides[key] for key in ("n_layer", "n_head", "n_embd") if key in overrides}
    config = Config.load(args.config, **sizes)
    batch, n_ctx = map(int, shape.split("x"))
    is_small = config.n_embd < 256
    return {
        **{key: config[key] for key in ("n_layer", "n_head", "n_embd", "bias", "beta2")},
        "task": "train",
        "config": args.config,
        "n_vocab": config.n_vocab or 257,
        "batch": batch,
        "n_ctx": n_ctx,
        "precision": precision,
        "steps": args.steps or (100 if is_small else 2),
        "warm_up": 20 if is_small else 2,
        "overrides": {"datasets": os.path.abspath(args.data) if args.data else "python-docs", **overrides},
    }
