"""gpt-neo's command line: python main.py --model NAME"""

import sys

from gpt_mesh.cli.gpt_neo import main

if __name__ == "__main__":
    sys.exit(main())
