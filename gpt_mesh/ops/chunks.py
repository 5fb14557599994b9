"""Cutting the tokens that the head sees into chunks, and on a CPU each chunk's logits into tiles."""

from collections.abc import Callable, Sequence

from gpt_mesh.mesh import jit
from gpt_mesh.mesh.shim import tf

# From matrices and vectors with a row for each token: two vectors, and perhaps what replaces the first matrix.
RowFunction = Callable[[Sequence[tf.Tensor], Sequence[tf.Tensor]], tuple[list[tf.Tensor], tf.Tensor | None]]


class Chunks:
    """All tokens in their order. Shapes are fixed, as XLA needs them."""

    def __init__(self, tokens: int, size: int) -> None:
        self._sizes = [min(size, tokens - start) for start in range(0, tokens, size)]

    def split(self, x: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(x, self._sizes)

    def join(self, chunks: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat(chunks, 0)

    def apply(
        self, function: RowFunction, matrices: Sequence[tf.Tensor], vectors: Sequence[tf.Tensor]
    ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        return function(matrices, vectors)


class CountedChunks(Chunks):
    """Only the tokens that count, and the few that fill the last tile. The others' results are zero.

    Matmuls take any number of rows. Kernels are compiled for one tile, which stays in the cache between their passes.
    """

    def __init__(self, counts: tf.Tensor, size: int, tile: int) -> None:
        self._tokens, self._size, self._tile = counts.shape[0], size, tile
        self._starts = range(0, self._tokens, size)
        self._order = tf.argsort(self._padded(tf.cast(counts, tf.int32)), direction="DESCENDING", stable=True)
        self._stop = -(-tf.math.count_nonzero(counts, dtype=tf.int32) // tile) * tile

    def split(self, x: tf.Tensor) -> list[tf.Tensor]:
        wanted = self._order[: self._stop]
        return [tf.gather(self._padded(x), wanted[start : start + self._size]) for start in self._starts]

    def join(self, chunks: Sequence[tf.Tensor]) -> tf.Tensor:
        shape = [len(self._starts) * self._size, *chunks[0].shape[1:]]
        return tf.scatter_nd(self._order[: self._stop, None], tf.concat(chunks, 0), shape)[: self._tokens]

    def apply(
        self, function: RowFunction, matrices: Sequence[tf.Tensor], vectors: Sequence[tf.Tensor]
    ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """Overwrites the first matrix, so that the logits and their gradient share one buffer."""
        tile, rows, replaces = self._tile, tf.shape(matrices[0])[0], []

        def body(start: tf.Tensor, first: tf.Tensor, results: tf.Tensor) -> tuple:
            def cut(x: tf.Tensor) -> tf.Tensor:
                return tf.slice(x, [start, *[0] * (x.shape.rank - 1)], [tile, *x.shape[1:]])

            found, new = function([cut(x) for x in (first, *matrices[1:])], [cut(x) for x in vectors])
            # The write waits for this op. To wait for a function that is inlined is not to wait for its results.
            places, both = start + tf.range(tile), tf.stack(found, 1)
            if new is not None:
                replaces.append(True)
                with tf.control_dependencies([both]):
                    first = tf.raw_ops.InplaceUpdate(x=first, i=places, v=new)
            return start + tile, first, tf.tensor_scatter_nd_update(results, places[:, None], both)

        state = 0, matrices[0], tf.zeros([rows, 2])
        _, first, results = jit.loop(lambda start, *_: start < rows, body, state)
        return tf.unstack(results, 2, axis=1), first if replaces else None

    def _padded(self, x: tf.Tensor) -> tf.Tensor:
        spare = len(self._starts) * self._size - self._tokens
        return tf.pad(x, [[0, spare], *[[0, 0]] * (x.shape.rank - 1)])
