"""gpt-neo's command line for tokenizers: python data_prep/train_tokenizer.py --base_dir DIR --vocab_size N"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # Works in a checkout that is not installed.

from gpt_mesh.cli.data_scripts import train_tokenizer

if __name__ == "__main__":
    sys.exit(train_tokenizer())
