"""gpt-neo's command line for tokenizing: python data_prep/create_tfrecords.py --input_dir DIR"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # Works in a checkout that is not installed.

from gpt_mesh.cli.data_scripts import create_tfrecords

if __name__ == "__main__":
    sys.exit(create_tfrecords())
