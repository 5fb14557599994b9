"""Sums as preferences, prompts and text, and a tiny Llama to tune on them."""

import torch
import transformers
from support import small
from vocabularies import turns, write_records

from gpt_mesh import Config, Estimator

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# Plain Adam at a constant rate on the records in their order, as the peers are set up.
PLAIN = {
    "lr": 0.003,
    "lr_decay": "none",
    "warmup_steps": 0,
    "weight_decay": 0,
    "shuffle": False,
    "eval_steps": 0,
}
PLAIN |= {"opt_name": "adamw", "beta2": 0.999, "epsilon": 1e-8, "gradient_clipping": 1.0, "train_steps": 5}


def save_base(folder="base", seed=0, **shape):
    with open("chat.jinja", "w") as file:
        file.write(TEMPLATE)
    Estimator(small(**{"architecture": "llama", "n_ctx": 64, "chat_template": "chat.jinja"} | shape)).export(
        folder
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def pairs(count=8):
    """Fewer than ten are all trained on."""
    return [
        {"prompt": f"{n * 7}+{n}=", "chosen": f" {n * 8}", "rejected": f" {n * 9 + 1}" + "!" * (n % 5)}
        for n in range(count)
    ]


def chats(count=8):
    return [{"messages": turns(f"{n}+{n}", f"{2 * n}" + "." * (n % 4))} for n in range(count)]


def config(records, folder="run", **keys):
    given = {"init_from": "base", "datasets": write_records("data.jsonl", records), "model_path": folder}
    return Config(PLAIN | given | {"n_ctx": 48, "train_batch_size": 4} | keys)


def vowels(completions, **_):
    """Random bytes earn it now and then, so some groups are all alike."""
    texts = (one if isinstance(one, str) else one[0]["content"] for one in completions)
    return [sum(letter in "aeiouAEIOU" for letter in text) for text in texts]


REWARD = {"reward": "vowels", "rollouts": 4, "rollout_tokens": 10}
