"""The Pile: python data_prep/pile.py DOWNLOAD, then train with datasets=pile. Its test file is left out."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # Works in a checkout that is not installed.

from gpt_mesh.cli.data_scripts import Recipe, run_recipe

RECIPE = Recipe(
    "pile",
    "00.jsonl.zst to 29.jsonl.zst, and val.jsonl.zst",
    train_files=r"\d+\.jsonl(\.zst)?",
    eval_files=r"val\.jsonl(\.zst)?",
    eval_fraction=0.0001,  # Only for a download without val.jsonl.zst.
)

if __name__ == "__main__":
    sys.exit(run_recipe(RECIPE))
