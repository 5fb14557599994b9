"""cuDNN's flash attention on one GPU's slices, through XLA's custom calls.

Those calls are no stable interface, and what cuDNN supports depends on its version and on the GPU.
So each problem is first tried on the GPU itself, against the blockwise kernels.
"""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gpt_mesh import runtime
from gpt_mesh.mesh import forms
from gpt_mesh.mesh.forms import Form
from gpt_mesh.mesh.shim import call_stablehlo, stablehlo_type, tf
from gpt_mesh.ops import attention_blocks
from gpt_mesh.ops.attention_blocks import Options
from gpt_mesh.text.progress import note

_TILE = 128  # For other lengths, some versions of cuDNN take a detour through a padding mask.
_TOLERANCE = 0.02  # Several times what rounding to bfloat16 costs.
_ELEMENTS = {tf.bfloat16: "BF16", tf.float16: "F16"}

# XLA finds each operand's dimensions from the matmuls that the kernel replaces. Their sides are [b]atch,
# [h]eads, [q]ueries, [k]eys and [f]eatures, and the last letter is the one that is summed over.
_FORWARD_MATMULS = {"bmm1": ("bqhf", "bkhf", "f"), "bmm2": ("bhqk", "bkhf", "k")}
_BACKWARD_MATMULS = {
    "bmm1_grad_gemm1": ("bhqk", "bqhf", "q"),
    "bmm1_grad_gemm2": ("bhqk", "bkhf", "k"),
    "bmm2_grad_gemm1": ("bhqk", "bqhf", "q"),
    "bmm2_grad_gemm2": ("bqhf", "bkhf", "f"),
}


def usable(gpu: str | None, options: Options, q: tf.Tensor, k: tf.Tensor) -> bool:
    """For causal attention with no other mask than a window, in which query i and key i are at position i."""
    if gpu is None or q.dtype not in _ELEMENTS:
        return False
    length, features = q.shape[3:]
    generations = _generations()
    return (
        min(generations, default=0) >= 8  # Ampere
        and features <= (256 if generations == {9} else 128)  # Hopper
        and features % 8 == 0
        and length % _TILE == 0
        and length == k.shape[2]
        and _passes(_Trial(gpu, forms.current_form(), options, tuple(q.shape), q.dtype))
    )


def forward(options: Options, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> list[tf.Tensor]:
    """The output and each query's log-sum-exp. Shapes are those of the blockwise kernels."""
    merged = _merged(q)
    out, log_sum = _custom_call(
        "__cudnn$fmhaSoftmax",
        _config(options, merged, _FORWARD_MATMULS),
        list(map(_by_position, (q, k, v))),
        [merged, tf.TensorSpec(merged.shape[:3], tf.float32)],
    )
    return [tf.reshape(out, q.shape), tf.reshape(log_sum, q.shape[:4])]


def backward(
    options: Options, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *results: tf.Tensor
) -> list[tf.Tensor]:
    """From the output's gradient and the two results, the gradients of q, k and v.

    Whether their bits repeat is not ours to ask: XLA sets that from its own determinism flags.
    """
    dy, out, log_sum = results
    merged = _merged(q)
    dq, dk, dv = _custom_call(
        "__cudnn$fmhaSoftmaxBackward",
        _config(options, merged, _BACKWARD_MATMULS),
        [*map(_by_position, (q, k, v)), tf.reshape(log_sum, merged.shape[:3]), *map(_by_position, (dy, out))],
        [merged, tf.TensorSpec(k.shape, k.dtype), tf.TensorSpec(v.shape, v.dtype)],
    )
    return [tf.reshape(dq, q.shape), dk, dv]


def _merged(q: tf.Tensor) -> tf.TensorSpec:
    """To cuDNN, a group is a run of consecutive heads."""
    batch, heads, group, length, features = q.shape
    return tf.TensorSpec([batch, heads * group, length, features], q.dtype)


def _by_position(x: tf.Tensor) -> tf.Tensor:
    """[batch, length, heads, features], as the projections make it: XLA cancels this transpose with theirs."""
    length = x.shape.rank - 2
    x = tf.transpose(x, [0, length, *range(1, length), length + 1])
    return tf.reshape(x, [*x.shape[:2], -1, x.shape[-1]])


def _config(options: Options, q: tf.TensorSpec, matmuls: dict[str, tuple[str, str, str]]) -> dict:
    """XLA's `CudnnfMHABackendConfig`."""
    batch, heads, length, _ = q.shape
    config = {
        "is_flash_attention": True,
        "fmha_scale": options.scale,
        "mask_type": "CAUSAL",
        "sliding_window_length": options.window if options.window and options.window < length else 0,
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


@functools.cache
def _generations() -> set[int]:
    """The major compute capabilities of this process's GPUs, which all run the same program."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return {(each.get("compute_capability") or (0, 0))[0] for each in details}


@dataclass(frozen=True)
class _Trial:
    """cuDNN picks its kernel by the whole shape, so it gets the real one. Only a few heads are compared."""

    gpu: str
    form: Form
    options: Options
    shape: tuple[int, ...]  # Of q.
    dtype: tf.DType

    def fault(self) -> str | None:
        try:
            with tf.device(self.gpu):
                run = tf.function(self._error, jit_compile=self.form is Form.WHOLE, autograph=False)
                error = float(run(*self._inputs()))
        except Exception as failure:  # Of whatever kind: the run can do without this kernel.
            return f"failed ({_cause(failure)})"
        return None if error <= _TOLERANCE else f"is off by {error:.1%}"

    def _inputs(self) -> list[tf.Tensor]:
        """q, k, v and the output's gradient. Scores have a variance of 1, whatever the scale."""
        keys = self.shape[:2] + self.shape[3:]
        spread = self.shape[-1] ** -0.5 / self.options.scale
        return [
            tf.cast(tf.random.stateless_normal(shape, [seed, 0], stddev=std), self.dtype)
            for seed, (shape, std) in enumerate([(self.shape, spread), (keys, 1), (keys, 1), (self.shape, 1)])
        ]

    def _error(self, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        options, length = self.options, self.shape[3]
        with forms.tracing(self.form):
            actual = forward(options, q, k, v)
            actual += backward(options, q, k, v, dy, *actual)

            q, k, v, dy = map(_corners, (q, k, v, dy))
            where = {"positions": tf.tile(tf.range(length)[None], [q.shape[0], 1]), "keys": tf.range(length)}
            blocks = attention_blocks.blocks_of(options, length, length, 0, True, None)
            expected = list(attention_blocks.forward(options, blocks, q, k, v, where))
            expected += attention_blocks.backward(options, blocks, q, k, v, where, dy, *expected)

            del actual[1], expected[1]  # The log-sum-exps show in the gradients.
            # Tile by tile, or the large values at the first positions would hide a fault at the last.
            errors = [
                _tile_norms(_corners(x) - y) / _tile_norms(y) for x, y in zip(actual, expected, strict=True)
            ]
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in actual])
            return tf.where(finite, tf.reduce_max(tf.concat(errors, 0)), float("inf"))


@functools.cache
def _passes(trial: _Trial) -> bool:
    # This thread is tracing a program; a new one is free of its graph and scopes.
    with runtime.muted_stderr(), ThreadPoolExecutor(1) as thread:
        fault = thread.submit(trial.fault).result()
    if fault:
        problem = f"{trial.dtype.name} queries {list(trial.shape)}"
        note(f"In a trial on {problem}, cuDNN's attention {fault}. Using the slower blockwise kernels.")
    return not fault


def _cause(failure: Exception) -> str:
    """TensorFlow puts Python's stack before an error's message."""
    stack = ("Graph execution error", "Detected at node", "File ", "<stack traces")
    lines = map(str.strip, str(failure).splitlines())
    return next((line[:200] for line in lines if line and not line.startswith(stack)), type(failure).__name__)


def _corners(x: tf.Tensor) -> tf.Tensor:
    """The first and last head of the first and last row, in float32."""
    for along in 0, 1:
        x = tf.gather(x, sorted({0, x.shape[along] - 1}), axis=along)
    return tf.cast(x, tf.float32)


def _tile_norms(x: tf.Tensor) -> tf.Tensor:
    return tf.norm(tf.reshape(x, [-1, _TILE * x.shape[-1]]), axis=1)
