"""transformers and lm-evaluation-harness at their best, for inference.py."""

import texts
import torch
import transformers
from protocol import CASE, serve, watch_device

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sample() -> None:
    """With its cache, and with prompts of like length in a batch, so that there is little padding."""
    dtype, prompts = getattr(torch, CASE.precision), texts.prompts(*CASE.prompts)
    model = transformers.AutoModelForCausalLM.from_pretrained(CASE.model, dtype=dtype).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CASE.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    @torch.inference_mode()
    def generate(prompts: list[str], count: int) -> None:
        ordered = sorted(tokenizer(prompts).input_ids, key=len)
        for first in range(0, len(ordered), CASE.batch):
            batch = tokenizer.pad({"input_ids": ordered[first : first + CASE.batch]}, return_tensors="pt")
            ids = model.generate(
                **batch.to(DEVICE), max_new_tokens=count, do_sample=False, pad_token_id=tokenizer.pad_token_id
            )[:, batch.input_ids.shape[1] :]
            assert ids.shape[1] == count, "The samples ended early."
            tokenizer.batch_decode(ids)

    shortest = sorted(prompts, key=len)[: CASE.batch]
    serve(
        lambda: generate(prompts, CASE.new_tokens),
        len(prompts) * CASE.new_tokens,
        lambda: generate(shortest, 4),
    )


def score() -> None:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(CASE.model, device=DEVICE, dtype=CASE.precision, batch_size=CASE.batch)
    requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(texts.passages(CASE.texts))]

    def run(count: int) -> None:
        model.loglikelihood(requests[:count], disable_tqdm=True)

    serve(lambda: run(CASE.texts), CASE.tokens, lambda: run(CASE.batch))


if DEVICE == "cuda":
    watch_device(torch.cuda.max_memory_allocated)
torch.set_float32_matmul_precision("highest")  # As ours: float32 is not TF32.
{"sample": sample, "score": score}[CASE.task]()
