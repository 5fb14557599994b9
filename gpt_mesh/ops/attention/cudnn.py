"""cuDNN's flash attention on one GPU's slices, through XLA's custom calls.

Those calls are no stable interface, and what cuDNN supports depends on its version and on the GPU.
So each problem is first tried on the GPU itself, against the blockwise kernels.
"""

import functools
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.config.layout import Layout
from gpt_mesh.console import note
from gpt_mesh.host import runtime
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.jit import Gpu, JitMode
from gpt_mesh.mesh.programs import Devices
from gpt_mesh.mesh.shim import call_stablehlo, stablehlo_type, tf
from gpt_mesh.mesh.xla import XlaMesh
from gpt_mesh.ops.attention import blockwise
from gpt_mesh.ops.attention.blockwise import AttentionOptions

Bounds = Mapping[str, tf.Tensor]  # As `Tokens` has them.

_TILE = 128  # For other lengths, some versions of cuDNN take a detour through a padding mask.
# The generations on which its backward pass can repeat its bits: Hopper, and Blackwell for data centres.
_REPEATABLE = {9, 10}
_TOLERANCE = 0.02  # Several times what rounding to bfloat16 costs.
_ELEMENTS = {tf.bfloat16: "BF16", tf.float16: "F16"}
_TARGETS = "__cudnn$fmhaSoftmax", "__cudnn$fmhaScaleBiasSoftmax"
_HIDDEN = {tf.bfloat16: -(2.0**30), tf.float16: -(2.0**15)}  # Not infinite: cuDNN subtracts such scores.

# XLA finds each operand's dimensions from the matmuls that the kernel replaces. Their sides are [b]atch,
# [h]eads, [q]ueries, [k]eys and [f]eatures, and the last letter is the one that is summed over.
_FORWARD_MATMULS = {"bmm1": ("bqhf", "bkhf", "f"), "bmm2": ("bhqk", "bkhf", "k")}
_BACKWARD_MATMULS = {
    "bmm1_grad_gemm1": ("bhqk", "bqhf", "q"),
    "bmm1_grad_gemm2": ("bhqk", "bkhf", "k"),
    "bmm2_grad_gemm1": ("bhqk", "bqhf", "q"),
    "bmm2_grad_gemm2": ("bqhf", "bkhf", "f"),
}


def supports(shape: tuple[int, ...], dtype: tf.DType) -> bool:
    """Whether the GPUs that the program is for should have a kernel for queries of this shape."""
    gpu, (length, features) = jit.current_gpu(), shape[3:]
    return (
        gpu is not None
        and dtype in _ELEMENTS
        and min(gpu.generations) >= 8  # Ampere
        and (not gpu.deterministic or gpu.generations <= _REPEATABLE)
        and features <= (256 if gpu.generations == {9} else 128)  # Hopper
        and features % 8 == 0
        and length % _TILE == 0
    )


def usable(options: AttentionOptions, shape: tuple[int, ...], dtype: tf.DType, masked: bool) -> bool:
    """For attention in which query i and key i are at position i. `masked` if it keeps within documents."""
    gpu = jit.current_gpu()
    if gpu is None or options.softcap or not supports(shape, dtype):  # XLA's calls take no cap on scores.
        return False
    if options.window and not options.causal:  # Their windows only reach back.
        return False
    return gpu.device is None or _passes(_Trial(gpu, options, shape, dtype, masked))


class Residuals(NamedTuple):
    """What the backward pass needs, as cuDNN takes it."""

    qkv: list[tf.Tensor]
    bias: list[tf.Tensor]
    out: tf.Tensor
    log_sum: tf.Tensor

    @classmethod
    def of(
        cls,
        options: AttentionOptions,
        q: tf.Tensor,
        k: tf.Tensor,
        v: tf.Tensor,
        bounds: Bounds,
        *results: tf.Tensor,
    ) -> "Residuals":
        """From the arguments and the results of `forward`."""
        out, log_sum = results
        qkv, per_query = list(map(_by_position, (q, k, v))), _merged(q).shape[:3]
        return cls(qkv, _bias(options, bounds, q.dtype), _by_position(out), tf.reshape(log_sum, per_query))


def forward(
    options: AttentionOptions, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, bounds: Bounds
) -> tuple[list[tf.Tensor], Residuals]:
    """The output and each query's log-sum-exp. Shapes are those of the blockwise kernels."""
    qkv, bias, merged = list(map(_by_position, (q, k, v))), _bias(options, bounds, q.dtype), _merged(q)
    out, log_sum = _custom_call(
        _TARGETS[bool(bias)],
        _config(options, merged, _FORWARD_MATMULS, bool(bias)),
        [*qkv, *bias],
        [merged, tf.TensorSpec(merged.shape[:3], tf.float32)],
    )
    saved = Residuals(qkv, bias, _by_position(out), log_sum)
    return [tf.reshape(out, q.shape), tf.reshape(log_sum, q.shape[:4])], saved


def backward(options: AttentionOptions, saved: Residuals, dy: tf.Tensor) -> list[tf.Tensor]:
    """From the output's gradient, those of q, k and v."""
    merged, keys = _merged(dy), tf.TensorSpec([*dy.shape[:2], *dy.shape[3:]], dy.dtype)
    config, gpu = _config(options, merged, _BACKWARD_MATMULS, bool(saved.bias)), jit.current_gpu()
    # XLA would mark only the first of equal calls, and then not find the others.
    if gpu and gpu.deterministic:
        config["force_deterministic"] = True
    dq, dk, dv = _custom_call(
        _TARGETS[bool(saved.bias)] + "Backward",
        config,
        [*saved.qkv, saved.log_sum, _by_position(dy), *saved.bias, saved.out],
        [merged, keys, keys],
    )
    return [tf.reshape(dq, dy.shape), dk, dv]


def _bias(options: AttentionOptions, bounds: Bounds, dtype: tf.DType) -> list[tf.Tensor]:
    """A term for the scores of all heads that hides other documents. XLA computes it once for all layers.

    cuDNN's packed sequences would need a bound on the documents in a row, and a Hopper GPU.
    """
    if (starts := bounds.get("starts")) is None:
        return []
    if options.causal:  # With the window, which before 9.10.2 cuDNN refuses beside a bias.
        keys = tf.range(starts.shape[1])
        seen = blockwise.seen_before(keys[:, None], {**bounds, "keys": keys}, options.window)[:, 0]
    else:
        seen = tf.equal(starts[:, None, None], starts[:, None, :, None])
    return [tf.where(seen, tf.constant(0, dtype), tf.constant(_HIDDEN[dtype], dtype))]


def _merged(q: tf.Tensor) -> tf.TensorSpec:
    """The shape of q with heads and groups as one dimension, which is how cuDNN takes grouped queries."""
    batch, heads, group, length, features = q.shape
    return tf.TensorSpec([batch, heads * group, length, features], q.dtype)


def _by_position(x: tf.Tensor) -> tf.Tensor:
    """[batch, length, heads, features], as the projections make it: XLA cancels this transpose with theirs."""
    length = x.shape.rank - 2
    x = tf.transpose(x, [0, length, *range(1, length), length + 1])
    return tf.reshape(x, [*x.shape[:2], -1, x.shape[-1]])


def _config(
    options: AttentionOptions, q: tf.TensorSpec, matmuls: dict[str, tuple[str, str, str]], has_bias: bool
) -> dict:
    """XLA's `CudnnfMHABackendConfig`."""
    batch, heads, length, _ = q.shape
    window = options.window if options.window and options.window < length and not has_bias else 0
    config = {
        "is_flash_attention": True,
        "fmha_scale": options.scale,
        "mask_type": "CAUSAL" if options.causal else "NO_MASK",
        "sliding_window_length": window,
        "max_seg_per_batch": 1,
        "intermediate_tensor_shape": {
            "element_type": _ELEMENTS[q.dtype],
            "dimensions": [batch, heads, length, length],
            "is_dynamic_dimension": [False] * 4,
            "layout": {"minor_to_major": [3, 2, 1, 0]},
        },
    }
    for name, (left, right, summed) in matmuls.items():
        config[f"{name}_dot_dimension_numbers"] = {
            f"{side}_{role}_dimensions": [letters.index(letter) for letter in wanted]
            for side, letters in (("lhs", left), ("rhs", right))
            for role, wanted in (("contracting", summed), ("batch", "bh"))
        }
    return config


def _custom_call(
    target: str, config: dict, operands: list[tf.Tensor], results: list[tf.TensorSpec]
) -> list[tf.Tensor]:
    def types(tensors: list) -> str:
        return ", ".join(stablehlo_type(x.shape, x.dtype) for x in tensors)

    def layouts(orders: list[list[int]]) -> str:
        return ", ".join(f"dense<{order}> : tensor<{len(order)}xindex>" for order in orders)

    names = [f"%x{i}" for i in range(len(operands))]
    parameters = [f"{name}: {types([x])}" for name, x in zip(names, operands, strict=True)]
    # Minor to major. Results are indexed with heads first, but lie in memory as the operands do.
    given = [list(reversed(range(x.shape.rank))) for x in operands]
    made = [[3, 1, 2, 0] if x.shape.rank == 4 else [2, 1, 0] for x in results]
    # The call's last result is its workspace. XLA gives it a size later, so it must not leave the module.
    module = f"""
        func.func public @main({", ".join(parameters)}) -> ({types(results)}) {{
          %y:{len(results) + 1} = "stablehlo.custom_call"({", ".join(names)}) {{
            call_target_name = "{target}",
            api_version = 2 : i32,
            backend_config = {json.dumps(json.dumps({"cudnn_fmha_backend_config": config}))},
            operand_layouts = [{layouts(given)}],
            result_layouts = [{layouts([*made, [0]])}]
          }} : ({types(operands)}) -> ({types(results)}, tensor<0xui8>)
          return {", ".join(f"%y#{i}" for i in range(len(results)))} : {types(results)}
        }}"""
    return call_stablehlo(module, operands, results)


@dataclass(frozen=True)
class _Trial:
    """Runs cuDNN on the real shape, by which it picks its kernel, and compares a few heads with ours."""

    gpu: Gpu
    options: AttentionOptions
    shape: tuple[int, ...]  # Of q.
    dtype: tf.DType
    masked: bool

    def fault(self) -> str | None:
        devices = Devices("GPU", {0: ""}, 1, JitMode.WHOLE, replicas=(self.gpu.device,), gpu=self.gpu)
        try:
            program = XlaMesh(devices, Layout()).program(self._run, {})
            (error, first), (_, second) = ([x.numpy() for x in program([np.int32(0)])[0]] for _ in range(2))
        except Exception as failure:  # Of whatever kind: the run can do without this kernel.
            return f"failed ({str(failure).partition('. Run `')[0].partition(chr(10))[0]:.200})"
        if not error <= _TOLERANCE:
            return f"is off by {error:.1%}"
        return "does not repeat its bits" if self.gpu.deterministic and first != second else None

    def _inputs(self, seed: tf.Tensor) -> list[tf.Tensor]:
        """q, k, v and the output's gradient. Scores have a variance of 1, whatever the scale."""
        keys = self.shape[:2] + self.shape[3:]
        spread = self.shape[-1] ** -0.5 / self.options.scale
        return [
            tf.cast(tf.random.stateless_normal(shape, [seed, index], stddev=std), self.dtype)
            for index, (shape, std) in enumerate(
                [(self.shape, spread), (keys, 1), (keys, 1), (self.shape, 1)]
            )
        ]

    def _run(self, _: Any, __: Any, seed: tf.Tensor) -> list[tf.Tensor]:
        """The largest error, and a checksum of the results."""
        options, length, (q, k, v, dy) = self.options, self.shape[3], self._inputs(seed)
        positions = tf.tile(tf.range(length)[None], [self.shape[0], 1])
        # Documents of another length in each row, which start inside tiles and also span them.
        sizes = (length * 2 // 3 + 7 * tf.range(self.shape[0])[:, None]) % length + 1
        starts = positions // sizes * sizes if self.masked else None
        actual, saved = forward(options, q, k, v, {"starts": starts} if self.masked else {})
        actual += backward(options, saved, dy)

        q, k, v, dy = map(_corners, (q, k, v, dy))
        where = {"positions": _ends(positions, 0), "keys": tf.range(length)}
        where |= dict.fromkeys(["starts", "key_starts"], _ends(starts, 0)) if self.masked else {}
        blocks = blockwise.blocks_of(options, length, length, 0, True, None)
        expected = list(blockwise.forward(options, blocks, q, k, v, where))
        expected += blockwise.backward(options, blocks, q, k, v, where, dy, *expected)

        del actual[1], expected[1]  # The log-sum-exps show in the gradients.
        # Tile by tile, or the large values at the first positions would hide a fault at the last.
        errors = [
            _tile_norms(_corners(x) - y) / _tile_norms(y) for x, y in zip(actual, expected, strict=True)
        ]
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in actual])
        bits = sum(tf.reduce_sum(tf.cast(tf.bitcast(x, tf.int16), tf.int32)) for x in actual)
        return [tf.where(finite, tf.reduce_max(tf.concat(errors, 0)), float("inf")), bits]


@functools.cache
def _passes(trial: _Trial) -> bool:
    # The trial runs on a new thread, to be outside the graph and the scopes that this one is tracing.
    with runtime.muted_stderr(), ThreadPoolExecutor(1) as thread:
        fault = thread.submit(trial.fault).result()
    if fault:
        problem = f"{trial.dtype.name} queries {list(trial.shape)}"
        note(f"In a trial on {problem}, cuDNN's attention {fault}. Using the slower blockwise kernels.")
    return not fault


def _corners(x: tf.Tensor) -> tf.Tensor:
    """The first and last head of the first and last row, in float32."""
    return tf.cast(_ends(_ends(x, 0), 1), tf.float32)


def _ends(x: tf.Tensor, along: int) -> tf.Tensor:
    return tf.gather(x, sorted({0, x.shape[along] - 1}), axis=along)


def _tile_norms(x: tf.Tensor) -> tf.Tensor:
    return tf.norm(tf.reshape(x, [-1, _TILE * x.shape[-1]]), axis=1)
