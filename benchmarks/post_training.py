"""A step of preferences and one of rewards with LoRA, against TRL's, on GSM8K's problems."""

import argparse
from pathlib import Path

from rounds import Contender, interleave, print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--objectives", nargs="+", default=["preference", "reward"])
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--parts", type=int, nargs="+", default=[8], help="TRL's micro-batches")
    parser.add_argument("--batch", type=int, help="pairs or prompts in a step")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for objective in args.objectives:
        case = {"model": args.model, "problems": str(args.problems.resolve()), "precision": args.precision}
        case |= {"objective": objective, "batch": args.batch or {"preference": 8, "reward": 2}[objective]}
        contenders = [Contender("gpt-mesh", "post_training.py", case | {"parts": 0})]
        # Smaller micro-batches have less padding, and need less memory.
        contenders += [
            Contender(f"TRL, {parts} micro-batches", "post_training.py", case | {"parts": parts})
            for parts in args.parts
        ]
        interleave(contenders, args.rounds)
        print_table(f"{objective}, {case['batch']} records a step", contenders, "steps/hour")


if __name__ == "__main__":
    main()
