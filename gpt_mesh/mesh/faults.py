"""Saying in plain words what the faults of TensorFlow and XLA mean for the user."""

import contextlib
import re
from collections.abc import Iterator

from gpt_mesh.errors import RunError, reason_of
from gpt_mesh.host import compile_cache

HOST_IS_GONE = (
    "Another host stopped answering. Saved checkpoints are intact: start all hosts again to resume."
)
_NO_MEMORY = (
    "A device ran out of memory. Saved checkpoints are intact. Lower tokens_per_mb_per_replica, or set "
    "recompute_grad=true; `gpt-mesh plan` shows what takes the room."
)
_CACHE_FAULT = r"[Ss]erialized (cache key|HLO|entry|executable)|xla_compile_cache_"


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    from gpt_mesh.mesh.shim import tf

    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise RunError(_NO_MEMORY) from error
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError) as error:
        raise RunError(HOST_IS_GONE) from error
    except tf.errors.OpError as error:
        if re.search(_CACHE_FAULT, error.message):
            raise RunError(
                f"A compiled program could not be cached or loaded ({reason_of(error)}). Remove "
                f"{compile_cache.programs_folder()}, or turn the cache off with TF_XLA_FLAGS={compile_cache.FLAG}="
            ) from error
        raise


def of_xla(error: Exception) -> RunError:
    """PJRT's errors have one type, and differ in their text."""
    text = str(error)
    reason = text.strip().partition("\n")[0][:300]
    if "RESOURCE_EXHAUSTED" in text:
        return RunError(_NO_MEMORY)
    if re.search(r"Gloo|UNAVAILABLE|DEADLINE_EXCEEDED|remote process exited", text):
        return RunError(HOST_IS_GONE)
    if "NCCL" in text:
        return RunError(
            f"NCCL failed ({reason}). It needs a GPU of its own for each device, so check that no two processes "
            "were given the same one. NCCL_DEBUG=WARN shows more."
        )
    return RunError(f"XLA failed ({reason}). Run `gpt-mesh check` the same way, and report what it prints.")
