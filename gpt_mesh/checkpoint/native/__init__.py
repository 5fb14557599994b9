"""Our own checkpoints. `writing` is imported apart, since it needs TensorFlow."""

from gpt_mesh.checkpoint.native.checkpoint import Checkpoint, Spares, digest_of, sha256
from gpt_mesh.checkpoint.native.reading import (
    BUNDLE,
    DIGESTS,
    FORMAT,
    FROZEN,
    MARKER,
    UNFINISHED,
    VERSION,
    checkpoint_folders,
    checkpoint_steps,
    checksum,
    folder_of,
    has_lost_marker,
    is_complete,
    literal,
    read_bundle,
    refuse_special,
    slice_spec,
)
