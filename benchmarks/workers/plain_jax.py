"""GPT-2 in JAX: one jitted step with donated buffers, its own attention (cuDNN's on a GPU), and free data."""

import functools
import os
from typing import Any

import numpy as np
from protocol import CASE, jax_peak, serve, watch_device

# JAX would otherwise look for a TPU, and take a whole GPU from the other contenders.
os.environ.setdefault("JAX_PLATFORMS", "cuda,cpu" if os.path.exists("/dev/nvidia0") else "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp

WIDTH, RNG = CASE.n_embd, np.random.default_rng(0)
ON_GPU = jax.default_backend() == "gpu"
KERNEL = "cudnn" if ON_GPU and CASE.precision != "float32" else "xla"


def layer(rows: int, columns: int) -> dict:
    weight = 0.02 * RNG.standard_normal((rows, columns), np.float32) if rows else np.ones(columns, np.float32)
    return {"weight": jnp.asarray(weight)} | ({"bias": jnp.zeros(columns)} if CASE.bias else {})


def dense(x: Any, p: dict) -> Any:
    x, p = jax.tree.map(lambda value: value.astype(CASE.precision), (x, p))
    return x @ p["weight"] + p.get("bias", 0)


def norm(x: Any, p: dict) -> Any:
    return jax.nn.standardize(x) * p["weight"] + p.get("bias", 0)


def loss_of(params: dict, ids: Any) -> Any:
    x = params["tokens"][ids[:, :-1]] + params["positions"]
    for first, qkv, mix, second, up, down in params["blocks"]:
        q, k, v = jnp.split(dense(norm(x, first), qkv).reshape(*x.shape[:2], 3 * CASE.n_head, -1), 3, 2)
        x += dense(
            jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=KERNEL).reshape(x.shape), mix
        )
        x += dense(jax.nn.gelu(dense(norm(x, second), up)), down)
    logits = dense(norm(x, params["norm"]), {"weight": params["tokens"].T}).astype(jnp.float32)
    return jnp.mean(jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, ids[:, 1:, None], -1)[..., 0])


@functools.partial(jax.jit, donate_argnums=0)
def step(state: tuple, ids: Any) -> tuple:
    params, m, v, count = state
    loss, gradients = jax.value_and_grad(loss_of)(params, ids)
    clip = 1 / jnp.maximum(1, jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(gradients))))
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * clip * g, m, gradients)
    v = jax.tree.map(lambda v, g: CASE.beta2 * v + (1 - CASE.beta2) * (clip * g) ** 2, v, gradients)

    def updated(p: Any, m: Any, v: Any) -> Any:
        direction = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - CASE.beta2**count)) + 1e-8)
        return p - 1e-5 * (direction + 0.1 * (p.ndim == 2) * p)

    return (jax.tree.map(updated, params, m, v), m, v, count + 1), loss


def main() -> None:
    if ON_GPU:
        watch_device(jax_peak)
    if CASE.precision == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")  # As ours: float32 is not TF32.
    shapes = [
        (0, WIDTH),
        (WIDTH, 3 * WIDTH),
        (WIDTH, WIDTH),
        (0, WIDTH),
        (WIDTH, 4 * WIDTH),
        (4 * WIDTH, WIDTH),
    ]
    params = {
        "tokens": layer(CASE.n_vocab, WIDTH)["weight"],
        "positions": layer(CASE.n_ctx, WIDTH)["weight"],
        "blocks": [[layer(*shape) for shape in shapes] for _ in range(CASE.n_layer)],
        "norm": layer(0, WIDTH),
    }
    state = params, jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params), jnp.ones([])

    def run(steps: int) -> None:
        nonlocal state
        for _ in range(steps):
            state, _ = step(
                state, RNG.integers(CASE.n_vocab, size=(CASE.batch, CASE.n_ctx + 1), dtype=np.int32)
            )
        jax.block_until_ready(state)

    serve(lambda: run(CASE.steps), CASE.steps * CASE.batch * CASE.n_ctx, lambda: run(CASE.warm_up))


main()
