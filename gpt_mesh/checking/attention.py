"""The attention kernel that these devices would use, against the textbook in float64."""

from typing import Any

import numpy as np

from gpt_mesh import ops
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.programs import Mesh
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.attention import cudnn

_BATCH, _HEADS, _GROUP, _LENGTH, _FEATURES = 2, 2, 2, 256, 64
_SCALE, _WINDOW, _DOCUMENT = _FEATURES**-0.5, 100, 90


def measure(mesh: Mesh, dtype: tf.DType, masked: bool) -> tuple[float, bool, bool]:
    """The largest relative error in the output and the gradients; whether cuDNN should have made them, and did.

    With `masked`, attention has a window and keeps within documents.
    """
    rng, positions = np.random.default_rng(0), np.tile(np.arange(_LENGTH, dtype=np.int32), (_BATCH, 1))
    queries, keys = (_BATCH, _HEADS, _GROUP, _LENGTH, _FEATURES), (_BATCH, _HEADS, _LENGTH, _FEATURES)
    shapes = {"q": queries, "k": keys, "v": keys, "dy": queries}
    values = {name: rng.normal(size=shape).astype(dtype.as_numpy_dtype) for name, shape in shapes.items()}
    feeds = values | {"positions": positions, "starts": positions // _DOCUMENT * _DOCUMENT}
    kernels: list[bool] = []

    def run(device: Device, _: Any, feeds: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        graph = ops.Graph()
        b, h, g, s, f = map(mtf.Dimension, ("batch", "heads", "group", "sequence", "head_features"), queries)
        m = mtf.Dimension("memory_length", _LENGTH)
        q, dy = (graph.input(name, [b, h, g, s, f], dtype) for name in ("q", "dy"))
        k, v = (graph.input(name, [b, h, m, f], dtype) for name in "kv")
        at, starts = (graph.input(name, [b, s], tf.int32) for name in ("positions", "starts"))
        masks: dict[str, Any] = {"window": _WINDOW, "bounds": {"starts": starts}} if masked else {}
        out = ops.softmax_attention(q, k, v, at, scale=_SCALE, in_order=True, **masks)
        kernels[:] = cudnn.supports(queries, dtype), out.operation.uses_cudnn(device.layout)
        no_weights: Any = None
        results = graph.lower(device, feeds, no_weights, [out, *out.operation.gradient([dy])[:3]])
        return [tf.cast(x, tf.float32) for x in results]

    seen = np.tri(_LENGTH)
    if masked:
        seen = (seen - np.tri(_LENGTH, k=-_WINDOW)) * (positions[0] >= feeds["starts"][0][:, None])
    expected = _textbook(seen, *(x.astype(np.float64) for x in values.values()))
    errors = [
        np.linalg.norm(actual.numpy() - wanted) / np.linalg.norm(wanted)
        for results in mesh.program(run, {})([feeds] * len(mesh.local))
        for actual, wanted in zip(results, expected, strict=True)
    ]
    return float(np.max(errors)), kernels[0], kernels[1]


def _textbook(
    seen: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, dy: np.ndarray
) -> list[np.ndarray]:
    k, v = k[:, :, None], v[:, :, None]
    weights = np.exp(_SCALE * q @ k.swapaxes(3, 4)) * seen
    weights /= weights.sum(-1, keepdims=True)
    d_weights = dy @ v.swapaxes(3, 4)
    d_scores = _SCALE * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    return [
        weights @ v,
        d_scores @ k,
        (d_scores.swapaxes(3, 4) @ q).sum(2),
        (weights.swapaxes(3, 4) @ dy).sum(2),
    ]
