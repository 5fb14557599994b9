"""Packs `gpt-mesh check` and the training benchmark for a GPU machine that has JAX and PyTorch, but no network.

    python benchmarks/pocket.py trial.tar.xz --python 3.12
    tar xf trial.tar.xz && sh trial/run.sh [options of compare.py]      # on that machine

It takes the versions that are installed here, and needs pip and strip.
"""

import argparse
import importlib.metadata
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
WITH_JAX_OR_PYTORCH = {"numpy", "ml-dtypes", "opt-einsum", "jinja2", "filelock", "typing-extensions"}
UNUSED = {"keras", "h5py", "grpcio", "libclang", "tensorboard", "future", "ftfy", "huggingface-hub"}
ONLY_IMPORTED = "tensorflow/python/profiler/internal/_pywrap_profiler_plugin"
UNUSED_FILES = [
    "bin",
    "tensorflow/include",
    "tensorflow/xla_aot_runtime_src",
    "tensorflow/compiler/tf2xla/ops/_xla_ops.so",
    f"{ONLY_IMPORTED}.so",
    "**/__pycache__",
    "**/*.pyi",
    "**/*_test.py",
    "*.dist-info/RECORD",
]
RUN = """cd "$(dirname "$0")" && export PYTHONPATH="$PWD" || exit
python3 -m gpt_mesh check
status=$?
python3 benchmarks/compare.py train --shape 32x1024 --precision bfloat16 --steps 10 --peers compiled jax \\
    --set tokenizer=bytes "$@" && exit $status
"""


def pins() -> list[str]:
    """Of all that gpt-mesh needs, directly or not, and that machine may lack."""
    needed = ["gpt-mesh"]
    for name in needed:
        for requirement in map(Requirement, importlib.metadata.requires(name) or []):
            other = canonicalize_name(requirement.name)
            applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
            if applies and other not in {*needed, *WITH_JAX_OR_PYTORCH, *UNUSED}:
                needed.append(other)
    return [
        f"{name}{'-cpu' * (name == 'tensorflow')}=={importlib.metadata.version(name)}" for name in needed[1:]
    ]


def gather(folder: Path, python: str) -> None:
    wheels = ["--no-deps", "--no-compile", "--only-binary=:all:", "--python-version", python]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *wheels, "-t", folder, *pins()], check=True)
    for name in "gpt_mesh", "configs", "benchmarks":
        shutil.copytree(ROOT / name, folder / name)
    (folder / f"{ONLY_IMPORTED}.py").touch()
    (folder / "run.sh").write_text(RUN)
    for path in [path for pattern in UNUSED_FILES for path in folder.glob(pattern)]:
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    subprocess.run(["strip", "--strip-unneeded", *folder.glob("tensorflow/**/*.so*")], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--python", default="3.12", help="that machine's version")
    args = parser.parse_args()
    if args.archive.exists():
        parser.error(f"{args.archive} exists already. Remove it, or give another name.")
    # Most of it is machine code, of which much repeats far apart.
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": 512 << 20}]
    with tempfile.TemporaryDirectory() as work:
        gather(Path(work, "trial"), args.python)
        with lzma.open(args.archive, "x", filters=filters) as packed, tarfile.open(None, "w|", packed) as tar:
            tar.add(Path(work, "trial"), "trial")
    print(f"{args.archive}: {args.archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
