"""What quantizing a model's layers costs it: in loss against NF4, and after tuning against plain LoRA."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from gpt_mesh import Config, Estimator


def save_nf4(name: str, folder: str) -> None:
    """QLoRA's type (Dettmers et al., 2023): quantiles of the normal distribution, times the largest of 64 weights."""
    sides = [torch.special.ndtri(torch.linspace(0.9677083, 0.5, count)) for count in (9, 8)]
    levels = torch.cat([-sides[1][:-1], sides[0].flip(0)]) / sides[0][0]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            blocks = module.weight.data.view(-1, 64)
            largest = blocks.abs().amax(1, keepdim=True)
            blocks[:] = levels[torch.bucketize(blocks / largest, (levels[1:] + levels[:-1]) / 2)] * largest
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="to score the model on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tune", nargs=2, metavar=("TRAIN", "TEST"), help="also tune on these records")
    args = parser.parse_args()
    stored, plain = f"hf:{args.model}", {"precision": "float32", "lora_rank": 8}
    with tempfile.TemporaryDirectory() as folder:
        save_nf4(args.model, folder)
        cases = {
            "float32": (stored, None),
            "8 bits": (stored, 8),
            "4 bits": (stored, 4),
            "NF4": (folder, None),
        }
        for name, (model, bits) in cases.items():
            estimator = Estimator.load(model, **plain, frozen_bits=bits, n_ctx=512)
            print(f"{name}: loss {estimator.evaluate(data=args.text, limit=12)['loss']:.4f}", flush=True)
        for bits in (None, 4, 8) if args.tune else ():
            data = dict(zip(["datasets", "eval_datasets"], args.tune, strict=True))
            keys = {"init_from": stored, "model_path": Path(folder, f"run-{bits}"), "frozen_bits": bits}
            config = Config.load("finetune", **plain, **data, **keys, train_epochs=1, steps_per_eval=0)
            print(
                f"tuned with frozen_bits={bits}: {Estimator(config).train().evaluate()['loss']:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
