"""Each token format, written and read from its description alone, with none of the package's own code."""

import itertools
import json
import struct
from pathlib import Path

import numpy as np

from gpt_mesh.host import runtime

EOS = 256


def write_jsonl(path, records):
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_records(path, feature, records, **others):
    tf = runtime.tensorflow()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for ids in records:
            example = tf.train.Example()
            if feature == "text":
                example.features.feature[feature].int64_list.value.extend(np.asarray(ids).tolist())
            else:
                example.features.feature[feature].bytes_list.value.append(np.asarray(ids, "<u2").tobytes())
            for name, value in others.items():
                example.features.feature[name].float_list.value.append(value)
            writer.write(example.SerializeToString())
    return str(path)


def chunked(ids, size):
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def write_llmc(path, ids, wide=False):
    header = np.zeros(256, "<i4")
    header[:3] = (20240801, 7, len(ids)) if wide else (20240520, 1, len(ids))
    Path(path).write_bytes(header.tobytes() + np.asarray(ids, "<u4" if wide else "<u2").tobytes())
    return str(path)


def write_bare(path, ids):
    np.asarray(ids, "<u2").tofile(path)
    return str(path)


def write_megatron(prefix, sequences, marks=None, code=8):
    dtype = np.dtype({8: "<u2", 4: "<i4", 7: "<f4"}[code])
    lengths = np.array([len(ids) for ids in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * dtype.itemsize
    marks = np.array(range(len(sequences) + 1) if marks is None else marks, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(marks))
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + marks.tobytes())
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")
    return str(prefix)


def read_records(path):
    """With TensorFlow's reader, which checks every checksum."""
    tf = runtime.tensorflow()
    examples = map(tf.train.Example.FromString, tf.compat.v1.io.tf_record_iterator(str(path)))
    return [list(example.features.feature["text"].int64_list.value) for example in examples]


def read_llmc(path):
    content = Path(path).read_bytes()
    magic, version, count = struct.unpack_from("<3i", content)
    ids = np.frombuffer(content, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], offset=1024)
    assert len(ids) == count
    return ids.tolist()


def read_split(folder, split="train"):
    """The ids of a folder that `tokenize` wrote."""
    manifest = json.loads(Path(folder, "dataset.json").read_text())
    paths = [Path(folder, shard["file"]) for shard in manifest["shards"][split]]
    if manifest["format"] == "bin":
        return [id_ for path in paths for id_ in read_llmc(path)]
    return [id_ for path in paths for record in read_records(path) for id_ in record]


def split_at(ids, eos=EOS):
    return [list(run) for is_eos, run in itertools.groupby(ids, lambda id_: id_ == eos) if not is_eos]


def byte_documents(ids):
    return [bytes(document).decode() for document in split_at(ids)]


def contents(folder):
    """Every file but dataset.json, which holds the folder's own path."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "dataset.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def take(corpus, position, batch_size, count, rows=None, n_vocab=1 << 17):
    """The ids of `count` batches, one sequence a row."""
    batches = corpus.batches(position, batch_size, rows, n_vocab=n_vocab)
    ids = np.concatenate([batch["ids"] for batch in itertools.islice(batches, count)])
    batches.close()
    return ids
