"""OpenWebText: python data_prep/openwebtext.py DOWNLOAD, then train with datasets=openwebtext."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # Works in a checkout that is not installed.

from gpt_mesh.cli.data_scripts import Recipe, run_recipe

RECIPE = Recipe(
    "openwebtext",
    "openwebtext.tar.xz, the urlsf_subset files in it, or a copy in Parquet",
    train_files=r"openwebtext\.tar(\.xz)?|urlsf_subset.*\.(tar|xz)|.*\.parquet",
    eval_fraction=0.0005,
)

if __name__ == "__main__":
    sys.exit(run_recipe(RECIPE))
