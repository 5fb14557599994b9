"""Random ways to place one small model, each compared with a single device."""

import math
import random

from support import DROPOUT, register_plugins, small, trained
from vocabularies import write_records

from gpt_mesh import InputError
from gpt_mesh.config.layout import find_clash

NAMES = [
    "batch",
    "sequence",
    "memory_length",
    "embd",
    "heads",
    "features_per_head",
    "intermediate_expanded",
    "vocab",
    "embed_sequence",
    "experts",
    "expert_hidden",
]
MESHES = [(2,), (2,), (3,), (4,), (2, 2), (2, 2), (2, 2), (3, 2), (4, 2), (2, 2, 2), (2, 1, 2)]
OPTIMIZERS = [
    {"opt_name": "adamw"},
    {"opt_name": "adam"},
    {"opt_name": "muon"},
    {"opt_name": "adafactor"},
    {"opt_name": "adafactor", "beta1": 0},
]
MODELS = [
    {"n_layer": 2},
    {
        "n_layer": 4,
        "architecture": "gpt_neo",
        "attention_types": ["global", "local"],
        "local_attention_radius": 5,
    },
    {"n_layer": 3, "architecture": "llama", "n_kv_head": 2, "ngram_embeddings": [31, 64]},
    {"n_layer": 2, "moe_layers": [0, 1], "moe_params": {"moe_num_experts": 4, "moe_loss_coef": 0.5}},
    {
        **{"n_layer": 4, "architecture": "qwen3_5", "attention_types": ["delta", "global"]},
        **{"n_kv_head": 2, "delta_value_heads": 4},
    },
    {
        **{"n_layer": 2, "architecture": "olmo2", "moe_layers": "all"},
        "moe_params": {"moe_num_experts": 6, "moe_top_k": 3, "moe_normalize": False},
    },
]
LORA = {"lora_rank": 2, "lora_token_ids": list(range(1, 257, 5))}
TUNINGS = [{}, LORA, {}, {"freeze": "token_embedding,layer_0/attention"}, {}]
MASKED = {"mlm_training": True, "mlm_mask_id": 3, "mlm_mask_prob": 0.4, "mlm_random_token_prob": 0.1}
OBJECTIVES = [
    {},
    MASKED,
    {"entmax_loss": True},
    {"objective": "focal", "branches": "squared,attention,mlp"},
    {**MASKED, "mlm_cls_token_id": 4, "mask_documents": True, "entmax_loss": True},
    {},
    {"objective": "focal", "branches": "attention,mlp,squared"},
]
PAIRS = [{"prompt": "a" * n, "chosen": "bc"[: 1 + n % 2], "rejected": "d"} for n in range(1, 8)]
TEXTS = [{"prompt": pair["prompt"], "completion": "bcd"} for pair in PAIRS]
REWARD = {"reward": "vowels", "rollouts": 6, "rollout_tokens": 6}
POST_TRAINING = [
    (TEXTS, REWARD | {"kl_weight": 0.1, "rollout_temperature": 1.5}),
    (PAIRS, {}),
    (TEXTS, {"teacher": "teacher", "distill_beta": 0.5}),
    (TEXTS, REWARD),
    (PAIRS, {"preference_loss": "simpo"}),
]


def is_compiled(seed):
    return seed % 4 < 2


def is_staged(seed):
    """Stages must be alike, which they are not if one layer is frozen."""
    return seed % 3 == 1 and "freeze" not in TUNINGS[seed % len(TUNINGS)]


def draw(seed):
    """What decides the numbers, and what must not."""
    register_plugins()
    rng = random.Random(seed)
    numbers = {
        # In turn, and shifted so that each model meets each kind of device.
        **DROPOUT,
        **MODELS[(seed + seed // len(MODELS)) % len(MODELS)],
        **rng.choice(OPTIMIZERS),
        "train_batch_size": 6,
        "lr": 0.003,
        **TUNINGS[seed % len(TUNINGS)],
        **OBJECTIVES[seed % len(OBJECTIVES)],
    }
    if "delta" in numbers.get("attention_types", ()):  # It cannot look ahead.
        numbers = {key: value for key, value in numbers.items() if not key.startswith("mlm_")}
    return numbers, _placement(seed, rng, numbers, is_staged(seed))


def draw_tuning(seed):
    """The same for a run on records. It writes them, and the models that the run needs."""
    rng, (records, keys) = random.Random(seed), POST_TRAINING[seed % len(POST_TRAINING)]
    shape = dict(MODELS[(seed + seed // len(MODELS)) % len(MODELS)])
    # A second model cannot be staged.
    stages = keys.get("preference_loss") == "simpo" or ("reward" in keys and "kl_weight" not in keys)
    placement = _placement(seed, rng, shape, stages)
    trained(**shape, model_path="base")
    trained(architecture="gemma2", n_embd=24, n_head=3, model_path="teacher")
    data = {"datasets": write_records("data.jsonl", records), "init_from": "base", "eval_steps": 0}
    return {
        **shape,
        **data,
        **keys,
        **rng.choice([{}, LORA, LORA | {"frozen_bits": 4}]),
        "train_batch_size": 3,
        "lr": 0.003,
    }, placement


def _placement(seed, rng, numbers, stages):
    """It may make the model shallower."""
    meshes = MESHES
    if is_compiled(seed):  # Compiling takes time for each layer on each device.
        repeats = len(numbers.get("attention_types", ["global"])) if stages else 1
        numbers["n_layer"], meshes = 2 * repeats, [mesh for mesh in MESHES if math.prod(mesh) <= 4]
    while True:
        axes = dict(zip("xyz", rng.choice(meshes), strict=False))
        rules = [("layers", rng.choice(list(axes)))] * stages
        for name in ["batch"] * rng.randrange(2) + rng.sample(NAMES, rng.randint(1, len(NAMES))):
            rule = name, rng.choice(list(axes))
            if name not in dict(rules) and not find_clash((*rules, rule)):
                rules.append(rule)
        placement = {
            "device_count": math.prod(axes.values()),
            "mesh_shape": ",".join(f"{axis}:{size}" for axis, size in axes.items()),
            "layout": ",".join(f"{name}:{axis}" for name, axis in rules),
            "tokens_per_mb_per_replica": rng.choice([None, 16, 32]),
            "recompute_grad": rng.random() < 0.5,
            "scan_layers": rng.random() < 0.5 or stages,
            "shard_state": rng.choice(["none", "optimizer", "all"]),
        }
        if stages and axes[dict(rules)["layers"]] == 1:
            continue
        try:
            small(**numbers, **placement)
        except InputError:  # An axis that does not divide its dimension.
            continue
        return placement
