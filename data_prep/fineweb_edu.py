"""FineWeb-Edu: python data_prep/fineweb_edu.py DOWNLOAD, then train with datasets=fineweb_edu."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # Works in a checkout that is not installed.

from gpt_mesh.cli.data_scripts import Recipe, run_recipe

RECIPE = Recipe(
    "fineweb_edu",
    "Parquet files such as sample/10BT/000_00000.parquet",
    train_files=r".*\.parquet",
    eval_fraction=0.001,
)

if __name__ == "__main__":
    sys.exit(run_recipe(RECIPE))
