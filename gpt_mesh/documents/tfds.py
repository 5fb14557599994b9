"""Documents from tensorflow-datasets: `tfds:NAME`, or `tfds:NAME@SPLIT`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from gpt_mesh.documents.inputs import TFDS
from gpt_mesh.documents.reading import Fragment, Reading, Record, find_keys, missing_key
from gpt_mesh.errors import InputError, suggest
from gpt_mesh.host import runtime


def read_tfds(spec: str, reading: Reading) -> Iterator[Fragment]:
    builder, split = _prepared(spec)
    names, key = list(builder.info.features.keys()), reading.options.text_key
    if not (found := find_keys(names, [key])):
        raise InputError(str(missing_key(spec, "feature", names, key)))
    in_order = _tfds().ReadConfig(interleave_cycle_length=1, try_autocache=False)
    examples = builder.as_dataset(split=split, shuffle_files=False, read_config=in_order)
    try:
        for number, example in enumerate(examples.as_numpy_iterator(), 1):
            value = example[found[key]]
            if getattr(value, "dtype", None) == "O":
                value = [part.decode(errors="surrogateescape") for part in value.ravel()]
            yield from reading.document(Record({key: value}, f"{spec}, example {number}"))
    except runtime.tensorflow().errors.OpError as error:
        raise InputError(f"{builder.data_dir}: is damaged ({error.message}). Build it again.") from None


def tfds_size(spec: str) -> int:
    builder, split = _prepared(spec)
    return int(builder.info.splits[split.partition("[")[0]].num_bytes)


def tfds_identity(spec: str) -> str:
    """A text that changes when the dataset does."""
    builder, split = _prepared(spec)
    return f"{builder.data_dir} {split} {tfds_size(spec)}"


def _prepared(spec: str) -> tuple[Any, str]:
    name, _, split = spec.removeprefix(TFDS).partition("@")
    split = split or "train"
    if re.match(r"\w+:[^\d*]", name):  # TFDS would ask its bucket about the namespace.
        raise InputError(f"{spec}: community datasets are not supported. Tokenize the dataset's own files.")
    if "data_dir=" in name:  # TFDS writes there, and imports the modules that the files there name.
        raise InputError(f"{spec}: a dataset's name may not choose its folder. Set TFDS_DATA_DIR instead.")
    tfds = _tfds()
    try:
        builder = tfds.builder(name, try_gcs=False)
        if not builder.is_prepared():
            with contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare(
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
                )
    except Exception as error:  # A builder is anybody's code.
        reason = "no dataset has this name" if isinstance(error, tfds.core.DatasetNotFoundError) else error
        raise InputError(
            f"{spec}: tensorflow-datasets could not provide it ({str(reason).strip():.300}). "
            "Check the name, and that TFDS_DATA_DIR is the folder that holds it."
        ) from None
    if split.partition("[")[0] not in list(builder.info.splits):
        raise InputError(f'{spec}: no split is named "{split}". {suggest(split, builder.info.splits)}')
    return builder, split


def _tfds() -> Any:
    runtime.tensorflow()
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core.utils import gcs_utils
    except ImportError:
        raise InputError("tfds: needs tensorflow-datasets. Run: pip install 'gpt-mesh[tfds]'") from None
    # Keeps TFDS from looking every name up in Google's bucket, and from signing in at a metadata server.
    gcs_utils._is_gcs_disabled = True
    return tfds
