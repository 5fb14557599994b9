"""GPT-2 in PyTorch at its best: its own attention kernel, fused AdamW, autocast, a padded vocabulary, free data.

It has the exact GELU and GPT-2's initial weights, or if the case is `plain`, the tanh GELU and PyTorch's own.
Which is faster depends on the machine.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from protocol import CASE, report, serve, watch_device
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width, bias = CASE.n_embd, CASE.bias
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=bias) for _ in range(2))
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias)
        self.up, self.down = nn.Linear(width, 4 * width, bias), nn.Linear(4 * width, width, bias)
        for layer in () if CASE.plain else (self.qkv, self.mix, self.up, self.down):
            nn.init.normal_(
                layer.weight,
                std=0.02 / (math.sqrt(2 * CASE.n_layer) if layer in (self.mix, self.down) else 1),
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, CASE.n_head, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x)), approximate="tanh" if CASE.plain else "none"))


class Gpt(nn.Module):
    def __init__(self, n_vocab: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(n_vocab, CASE.n_embd))
        self.positions = nn.Parameter(0.02 * torch.randn(CASE.n_ctx, CASE.n_embd))
        self.layers = nn.Sequential(
            *(Block() for _ in range(CASE.n_layer)), nn.LayerNorm(CASE.n_embd, bias=CASE.bias)
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        logits = F.linear(self.layers(F.embedding(ids[:, :-1], self.tokens) + self.positions), self.tokens)
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


class Trainer:
    def __init__(self, n_vocab: int, stream: torch.Tensor) -> None:
        self.model, self._windows = Gpt(n_vocab).to(DEVICE), stream.to(DEVICE).unfold(0, CASE.n_ctx + 1, 1)
        self._loss = torch.compile(self.model) if CASE.compiled else self.model
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim == rank], "weight_decay": decay}
            for rank, decay in ((2, 0.1), (1, 0.0))
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, CASE.beta2), fused=True)

    def step(self, lr: float) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        with torch.autocast(DEVICE, getattr(torch, CASE.precision), enabled=CASE.precision != "float32"):
            loss = self._loss(self._windows[torch.randint(len(self._windows), [CASE.batch])])
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()


def train() -> None:
    n_vocab = CASE.n_vocab + -CASE.n_vocab % 64 if CASE.n_vocab > 4096 else CASE.n_vocab
    trainer = Trainer(n_vocab, torch.randint(CASE.n_vocab, [1 << 18]))

    def run(steps: int) -> list[float]:
        return [trainer.step(1e-5) for _ in range(steps)]

    serve(lambda: run(CASE.steps), CASE.steps * CASE.batch * CASE.n_ctx, lambda: run(CASE.warm_up))


def recipe() -> None:
    """nanoGPT's CPU recipe on the characters of a text, then the loss on all of its last tenth."""
    alphabet, ids = torch.tensor(list(Path(CASE.text).read_bytes())).unique(return_inverse=True)
    cut = int(0.9 * len(ids))
    trainer = Trainer(len(alphabet), ids[:cut])
    for step in range(2000):
        cosine = 0.5 * (1 + math.cos(math.pi * (step - 100) / 1900))
        trainer.step(1e-3 * (step + 1) / 101 if step < 100 else 1e-4 + 9e-4 * cosine)
    held_out = ids[cut:].to(DEVICE).unfold(0, CASE.n_ctx + 1, CASE.n_ctx)
    with torch.no_grad():
        report(
            loss=sum(trainer.model(rows).item() * len(rows) for rows in held_out.split(64)) / len(held_out)
        )


def lora() -> None:
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(CASE.model, dtype=getattr(torch, CASE.precision))
    settings = peft.LoraConfig(r=CASE.rank, lora_alpha=2 * CASE.rank, target_modules="all-linear")
    model = peft.get_peft_model(base, settings).to(DEVICE).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def run(steps: int) -> None:
        for _ in range(steps):
            ids = torch.randint(base.config.vocab_size, [CASE.batch, CASE.n_ctx], device=DEVICE)
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

    serve(lambda: run(CASE.steps), CASE.steps * CASE.batch * CASE.n_ctx, lambda: run(CASE.warm_up))


if DEVICE == "cuda":
    watch_device(torch.cuda.max_memory_allocated)
torch.set_float32_matmul_precision("highest")  # As ours: float32 is not TF32.
{"train": train, "recipe": recipe, "lora": lora}[CASE.task]()
