"""The variables that TensorFlow reads only once. Whatever the user has set stays as it is."""

import importlib.metadata
import os
import platform


def prepare() -> None:
    """Sets the variables. Call it before TensorFlow is imported."""
    defaults = {
        "TF_CPP_MIN_LOG_LEVEL": "3",
        # What one read of a bucket fetches; token files are read in small blocks, at random.
        "GCS_READ_CACHE_BLOCK_SIZE_MB": "4",
        "GCS_READ_CACHE_MAX_SIZE_MB": "0",
    }
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow turns oneDNN on only for recent CPUs, yet its matmuls win on older ones too.
        defaults["TF_ENABLE_ONEDNN_OPTS"] = "1"
        # The thread that starts a matmul takes a share of it, rather than sleeping until another has woken.
        defaults["TF_ONEDNN_THREADPOOL_USE_CALLER_THREAD"] = "true"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def add_flags(variable: str, *flags: str) -> None:
    given = os.environ.get(variable, "")
    if given and not given.lstrip().startswith("-"):  # It names a file of flags.
        return
    new = [flag for flag in flags if flag.partition("=")[0] not in given]
    os.environ[variable] = " ".join([given, *new]).strip()


def tensorflow_builds() -> dict[str, str]:
    """The installed distributions that fill the `tensorflow` folder, with their versions."""
    found = {}
    for name in "tensorflow", "tensorflow-cpu", "tf-nightly":
        for distribution in importlib.metadata.distributions(name=name):
            found[name] = distribution.version
    return found
