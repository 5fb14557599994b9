"""cuDNN's attention without a GPU: the call against JAX's, and all around it with a stand-in for the call."""

import dataclasses
import functools
import itertools
import json
import re

import jax
import numpy as np
import pytest
from support import relative_error

from gpt_mesh import ops
from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh import pjrt, xla
from gpt_mesh.mesh.collectives import XlaCollectives
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import Gpu, JitMode, targeting
from gpt_mesh.mesh.programs import Devices, Program
from gpt_mesh.mesh.shim import call_stablehlo, mtf, tf
from gpt_mesh.ops.attention import cudnn
from gpt_mesh.ops.attention.blockwise import AttentionOptions

jnp = jax.numpy
SHAPE = batch, heads, group, length, features = 3, 2, 2, 128, 8
SCALE, WINDOW, DOCUMENT, SHARED = 0.3, 20, 50, 6
HOPPER = Gpu(frozenset({9}), device=pjrt.cpus(1, None)[0])


@pytest.fixture(autouse=True)
def fresh_verdicts(monkeypatch):
    # Verdicts on stand-ins must not outlive their test.
    monkeypatch.setattr(cudnn, "_passes", functools.cache(cudnn._passes.__wrapped__))


def specs(shape=SHAPE, dtype=tf.bfloat16):
    """Of q, k, v and the output's gradient."""
    keys = shape[:2] + shape[3:]
    return [tf.TensorSpec(each, dtype) for each in (shape, keys, keys, shape)]


def program(shape=SHAPE, dtype=tf.bfloat16, extra=None, **options):
    """From q, k, v and the output's gradient, the output and the three gradients."""
    graph = ops.Graph()
    b, h, g, s, f = map(mtf.Dimension, ("batch", "heads", "group", "sequence", "head_features"), shape)
    m, slots = mtf.Dimension("memory_length", s.size), mtf.Dimension("slots", 2)
    dims = {"q": [b, h, g, s, f], "k": [b, h, m, f], "v": [b, h, m, f], "dy": [b, h, g, s, f]}
    q, k, v, dy = (graph.input(name, each, dtype) for name, each in dims.items())
    positions = graph.input("positions", [b, s], tf.int32)
    extras = {
        "starts": {"starts": graph.input("starts", [b, s], tf.int32)},
        "prefixes": {name: graph.input(name, [b, s], tf.int32) for name in ("starts", "origins", "prefixes")},
        "learned": (graph.input("learned", [h, slots, f], dtype),) * 2,
        "dropout": (0.1, graph.constant([1], tf.int32), graph.coordinates(b)),
    }
    options = {"scale": SCALE, "in_order": True, **options} | (
        {"bounds" if extra in ("starts", "prefixes") else extra: extras[extra]} if extra else {}
    )
    out = ops.softmax_attention(q, k, v, positions, **options)
    outputs = [out, *out.operation.gradient([dy])[:3]]

    def run(device, _, inputs):
        feeds = dict(zip(dims, inputs, strict=True))
        for name in "kv":
            feeds[name] = device.split(feeds[name], device.layout.axes_of(m.name), 2)
        feeds["positions"] = tf.tile(tf.range(s.size)[None], [b.size, 1])
        feeds["starts"] = feeds["positions"] // DOCUMENT * DOCUMENT
        feeds |= {"origins": tf.maximum(feeds["starts"] - SHARED, 0), "prefixes": 0 * feeds["starts"]}
        feeds["learned"] = tf.zeros([h.size, slots.size, f.size], dtype)
        return graph.lower(device, feeds, None, outputs)

    return run


@functools.cache
def problem(extra, causal):
    """Inputs, and the results by the textbook in float64."""
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=spec.shape).astype(jnp.bfloat16) for spec in specs()]
    q, k, v, dy = map(np.float64, inputs)
    k, v = k[:, :, None], v[:, :, None]
    seen = np.tri(length) - np.tri(length, k=-WINDOW) if causal else np.ones([length, length])
    if extra:
        documents = np.arange(length) // DOCUMENT
        seen *= documents == documents[:, None]
    if extra == "prefixes":
        own = np.arange(DOCUMENT, length) % DOCUMENT + SHARED
        seen[DOCUMENT:, :SHARED] = own[:, None] - np.arange(SHARED) < WINDOW
    weights = np.exp(SCALE * q @ k.swapaxes(3, 4)) * seen
    weights /= weights.sum(-1, keepdims=True)
    d_weights = dy @ v.swapaxes(3, 4)
    d_scores = SCALE * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    dk, dv = (d_scores.swapaxes(3, 4) @ q).sum(2), (weights.swapaxes(3, 4) @ dy).sum(2)
    return inputs, [weights @ v, d_scores @ k, dk, dv]


def assert_right(extra=None, causal=True):
    """On a CPU that passes for a GPU."""
    inputs, expected = problem(extra, causal)
    mesh = xla.XlaMesh(
        Devices("GPU", {0: "CPU:0"}, 1, JitMode.WHOLE, replicas=(HOPPER.device,), gpu=HOPPER), Layout()
    )
    (results,) = mesh.program(program(window=WINDOW if causal else None, extra=extra, causal=causal), {})(
        [inputs]
    )
    for actual, wanted in zip(results, expected, strict=True):
        assert relative_error(actual.numpy(), wanted) < 0.01


@functools.cache
def plain_module(shapes, scale, window, mask_type):
    """JAX's plain attention, taking and returning what the custom calls do."""

    def attend(q, k, v, *bias):
        wide = (x.astype(jnp.float32) for x in (q, k, v))
        return jax.nn.dot_product_attention(
            *wide,
            *bias,
            scale=scale,
            is_causal=mask_type == "CAUSAL",
            local_window_size=(window - 1, 0) if window else None,
            return_residual=True,
        )

    def forward(q, k, v, *bias):
        out, log_sum = attend(q, k, v, *bias)
        return out.swapaxes(1, 2).astype(q.dtype), log_sum.swapaxes(1, 2)

    def backward(q, k, v, log_sum, dy, *rest):
        *bias, out = rest
        mine, pull, my_log_sum = jax.vjp(lambda *qkv: attend(*qkv, *bias), q, k, v, has_aux=True)
        is_intact = (abs(mine - out).max() < 0.05) & (abs(my_log_sum.swapaxes(1, 2) - log_sum).max() < 1e-3)
        return [jnp.where(is_intact, x.swapaxes(1, 2), jnp.nan) for x in pull(dy.astype(jnp.float32))]

    return jax.jit(forward if len(shapes) <= 4 else backward).lower(*shapes).as_text()


def stand_in(monkeypatch, spoil=None):
    """Replaces the custom calls. Returns the list of those that were made."""
    targets = []

    def call(target, config, operands, results):
        targets.append(target)
        assert not ("Bias" in target and config["sliding_window_length"])  # As cuDNN before 9.10.2 does.
        shapes = tuple(jax.ShapeDtypeStruct(tuple(x.shape), x.dtype.as_numpy_dtype) for x in operands)
        module = plain_module(
            shapes, config["fmha_scale"], config["sliding_window_length"], config["mask_type"]
        )
        results = call_stablehlo(module, operands, results)
        return [*results[:2], spoil(results[2])] if spoil and "Backward" in target else results

    monkeypatch.setattr(cudnn, "_custom_call", call)
    return targets


def custom_calls(hlo):
    """From HLO text, each call's target, result and operand layouts, version and config."""
    pattern = (
        r'= (\(.*\)) custom-call\(.*custom_call_target="(.*?)", operand_layout_constraints=(.*), '
        r"api_version=(\w+),.*backend_config=(.*)"
    )
    return [(*found[:4], essentials(json.loads(found[4]))) for found in re.findall(pattern, hlo)]


def essentials(config):
    """As XLA reads it: numbers may be quoted, defaults may be left out, and two fields have no effect here."""
    if isinstance(config, dict):
        fields = {key: essentials(x) for key, x in config.items() if key not in ("algorithm", "seed")}
        return {key: x for key, x in fields.items() if x and x != "PRIMITIVE_TYPE_INVALID"}
    if isinstance(config, list):
        return list(map(essentials, config))
    return int(config) if str(config).isdigit() else config


@pytest.mark.parametrize(
    ("dtype", "window", "extra", "causal"),
    [
        (tf.bfloat16, None, None, True),
        (tf.float16, WINDOW, None, True),
        (tf.bfloat16, None, "starts", True),
        (tf.bfloat16, None, None, False),
        (tf.bfloat16, None, "starts", False),
    ],
)
def test_the_custom_calls_are_those_that_jax_makes(monkeypatch, dtype, window, extra, causal):
    from jax._src.cudnn import fused_attention_stablehlo

    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91002)
    # XLA makes a bias's gradient only if the call has a result for it. A mask needs none.
    monkeypatch.setattr(fused_attention_stablehlo, "should_export_dbias", lambda *_: False)
    monkeypatch.setattr(cudnn, "_passes", lambda trial: True)

    def theirs(q, k, v, dy):
        attend = functools.partial(
            jax.nn.dot_product_attention,
            mask=jnp.ones([batch, 1, length, length], bool) if extra else None,
            scale=SCALE,
            is_causal=causal,
            local_window_size=window and (window - 1, 0),
            implementation="cudnn",
        )
        out, pull = jax.vjp(attend, q, k, v)
        return out, pull(dy)

    def ours(*inputs):
        with targeting(JitMode.WHOLE, HOPPER):
            run = program(dtype=dtype, window=window, extra=extra, causal=causal)
            return run(Device(Layout(), tf.constant(0), None), {}, inputs)

    shapes = [(batch, length, n, features) for n in (heads * group, heads, heads, heads * group)]
    traced = jax.jit(theirs).trace(*(jax.ShapeDtypeStruct(x, dtype.as_numpy_dtype) for x in shapes))
    expected = traced.lower(lowering_platforms=("cuda",)).as_text("hlo")
    compiled = tf.function(ours, jit_compile=True, autograph=False)
    actual = compiled.experimental_get_compiler_ir(*specs(dtype=dtype))("hlo")
    wanted = custom_calls(expected)
    assert len(wanted) == 2
    wanted[1][-1]["cudnn_fmha_backend_config"]["force_deterministic"] = True  # JAX leaves that to XLA.
    assert custom_calls(actual) == wanted


@pytest.mark.parametrize(
    ("extra", "causal"), [("starts", True), (None, True), ("starts", False), ("prefixes", True)]
)
def test_a_kernel_that_passes_its_trial_is_used_and_gives_the_right_gradients(
    monkeypatch, capfd, extra, causal
):
    targets = stand_in(monkeypatch)
    assert_right(extra, causal)
    # The trial, then the program.
    name = "__cudnn$fmhaScaleBiasSoftmax" if extra else "__cudnn$fmhaSoftmax"
    assert targets == [name, name + "Backward"] * 2
    assert not capfd.readouterr().err


def test_a_kernel_that_does_not_compile_costs_one_line_and_no_accuracy(capfd):
    assert_right()  # XLA for CPUs refuses the real calls.
    (line,) = capfd.readouterr().err.splitlines()
    assert re.search(r"bfloat16 queries \[3, 2, 2, 128, 8\].* failed .*__cudnn\$fmha.* blockwise", line)


@pytest.mark.parametrize(("where", "factor"), [((-1, -1), 1.05), ((1, 0, 5, 0), np.nan)], ids=["off", "nan"])
def test_a_kernel_with_a_wrong_gradient_is_not_used(monkeypatch, capfd, where, factor):
    factors = np.ones([batch, heads, length, features], jnp.bfloat16)
    factors[where] = factor
    stand_in(monkeypatch, lambda dv: dv * factors)
    with tf.Graph().as_default(), targeting(JitMode.WHOLE, HOPPER):
        assert not cudnn.usable(AttentionOptions(SCALE, WINDOW, 0.0, True), SHAPE, tf.bfloat16, False)
    (line,) = capfd.readouterr().err.splitlines()
    assert "is off by" in line


def test_a_kernel_that_ignores_the_mask_of_documents_is_not_used(monkeypatch, capfd):
    stand_in(monkeypatch)
    monkeypatch.setattr(cudnn, "_HIDDEN", {tf.bfloat16: 0.0})
    with tf.Graph().as_default(), targeting(JitMode.WHOLE, HOPPER):
        assert not cudnn.usable(AttentionOptions(SCALE, WINDOW, 0.0, True), SHAPE, tf.bfloat16, True)
    assert "is off by" in capfd.readouterr().err


def test_a_kernel_whose_bits_do_not_repeat_is_used_only_without_determinism(monkeypatch, capfd):
    stand_in(monkeypatch)
    launch, seeds = Program.__call__, itertools.count()
    monkeypatch.setattr(Program, "__call__", lambda self, _: launch(self, [np.int32(next(seeds))]))
    for deterministic in False, True:
        with targeting(JitMode.WHOLE, dataclasses.replace(HOPPER, deterministic=deterministic)):
            assert (
                cudnn.usable(AttentionOptions(SCALE, None, 0.0, True), SHAPE, tf.bfloat16, False)
                != deterministic
            )
    assert "does not repeat its bits" in capfd.readouterr().err


def is_chosen(generations=(8,), deterministic=False, split=None, shape=SHAPE, dtype=tf.bfloat16, **options):
    layout = Layout((("x", 2),), ((split, "x"),)) if split else Layout()
    gpu = generations and Gpu(frozenset(generations), deterministic)
    with tf.Graph().as_default() as graph, targeting(JitMode.WHOLE, gpu):
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs(shape, dtype)]
        program(shape, dtype, **options)(Device(layout, tf.constant(0), XlaCollectives(layout)), {}, inputs)
    calls = sum(op.type == "XlaCallModule" for op in graph.get_operations())
    return {0: False, 2: True}[calls]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, True),
        ({"dtype": tf.float16, "window": 7}, True),
        ({"shape": (1, 1, 1, 256, 128), "generations": [10]}, True),
        ({"shape": (1, 1, 1, 128, 256), "generations": [9]}, True),
        ({"shape": (1, 1, 1, 128, 256), "generations": [8, 9]}, False),
        ({"shape": (1, 1, 1, 128, 12)}, False),
        ({"shape": (1, 1, 1, 100, 8)}, False),
        ({"generations": None}, False),
        *(({"deterministic": True, "generations": [n]}, n in (9, 10)) for n in (8, 9, 10, 12)),
        ({"generations": [7, 8]}, False),
        ({"dtype": tf.float32}, False),
        ({"in_order": False}, False),
        ({"split": "sequence", "shape": (1, 1, 1, 256, 8)}, False),
        ({"split": "memory_length"}, False),
        ({"extra": "starts"}, True),
        ({"extra": "starts", "causal": False}, True),
        ({"window": 7, "causal": False}, False),
        ({"extra": "learned"}, False),
        ({"extra": "dropout"}, False),
    ],
    ids=str,
)
def test_cudnn_is_chosen_only_for_what_it_computes(case, expected):
    assert is_chosen(**case) is expected
