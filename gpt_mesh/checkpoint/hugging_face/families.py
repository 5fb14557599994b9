"""What the keys of a `config.json` mean, in one table for each `model_type`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpt_mesh.checkpoint.hugging_face import rotary, rules
from gpt_mesh.config import ModelSettings

Values = dict[str, Any]


@dataclass(frozen=True)
class Family:
    model_class: str
    keys: dict[str, tuple[str, Any]]  # Ours -> theirs, and its default in transformers.
    tied: bool  # The default of `tie_word_embeddings`.
    read: Callable[[Values], Values]  # The settings that `keys` cannot give.
    write: Callable[[ModelSettings], Values]
    dropouts: dict[str, str] = field(default_factory=lambda: {"attn_dropout": "attention_dropout"})
    # Keys of this family that are supported at one value only, which is their default.
    fixed: Values = field(default_factory=dict)


class Wrapper(NamedTuple):
    """A model that also sees images. Its text part is read, and the rest is left out."""

    text: str  # That part's `model_type`.
    tied: bool


def _llama_keys(
    vocab: int, inner: int, positions: int, kv_heads: int | None, head: int | None, **others: Any
) -> dict:
    """`others` are defaults that differ from Llama's."""
    keys: dict[str, tuple[str, Any]] = {
        "n_vocab": ("vocab_size", vocab),
        "n_positions": ("max_position_embeddings", positions),
        "n_embd": ("hidden_size", 4096),
        "n_layer": ("num_hidden_layers", 32),
        "n_head": ("num_attention_heads", 32),
        "n_kv_head": ("num_key_value_heads", kv_heads),
        "head_size": ("head_dim", head),
        "n_inner": ("intermediate_size", inner),
        "activation_function": ("hidden_act", "silu"),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
    }
    return keys | {ours: (keys[ours][0], default) for ours, default in others.items()}


def _gemma_keys(vocab: int, positions: int, logit_softcap: float | None) -> dict:
    return _llama_keys(vocab, 9216, positions, 4, 256) | {
        "n_embd": ("hidden_size", 2304),
        "n_layer": ("num_hidden_layers", 26),
        "n_head": ("num_attention_heads", 8),
        "activation_function": ("hidden_activation", "gelu_pytorch_tanh"),
        "query_pre_attn_scalar": ("query_pre_attn_scalar", 256),
        "logit_softcap": ("final_logit_softcapping", logit_softcap),
    }


_GEMMA_FIXED = {"attention_bias": False, "use_bidirectional_attention": False}
FAMILIES = {
    "gpt2": Family(
        "GPT2LMHeadModel",
        {
            "n_vocab": ("vocab_size", 50257),
            "n_positions": ("n_positions", 1024),
            "n_embd": ("n_embd", 768),
            "n_layer": ("n_layer", 12),
            "n_head": ("n_head", 12),
            "n_inner": ("n_inner", None),
            "activation_function": ("activation_function", "gelu_new"),
            "norm_epsilon": ("layer_norm_epsilon", 1e-5),
            "scale_attention": ("scale_attn_weights", True),
        },
        tied=True,
        read=lambda stored: {"architecture": "gpt2"},
        write=lambda settings: {},
        dropouts={"embed_dropout": "embd_pdrop", "attn_dropout": "attn_pdrop", "res_dropout": "resid_pdrop"},
    ),
    "gpt_neo": Family(
        "GPTNeoForCausalLM",
        {
            "n_vocab": ("vocab_size", 50257),
            "n_positions": ("max_position_embeddings", 2048),
            "n_embd": ("hidden_size", 2048),
            "n_layer": ("num_layers", 24),
            "n_head": ("num_heads", 16),
            "n_inner": ("intermediate_size", None),
            "activation_function": ("activation_function", "gelu_new"),
            "norm_epsilon": ("layer_norm_epsilon", 1e-5),
            "local_attention_radius": ("window_size", 256),
        },
        tied=True,
        read=rules.read_gpt_neo,
        write=rules.write_gpt_neo,
        dropouts={
            "embed_dropout": "embed_dropout",
            "attn_dropout": "attention_dropout",
            "res_dropout": "resid_dropout",
        },
    ),
    "llama": Family(
        "LlamaForCausalLM",
        _llama_keys(32000, 11008, 2048, None, None),
        tied=False,
        read=rules.read_llama,
        write=rules.write_llama,
        fixed={"use_sliding_window": False},
    ),
    "mistral": Family(
        "MistralForCausalLM",
        _llama_keys(32000, 14336, 131072, 8, None),
        tied=False,
        read=rules.read_mistral,
        write=lambda settings: rotary.write(settings) | {"sliding_window": settings.local_attention_radius},
        fixed={"use_sliding_window": False},
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        _llama_keys(151936, 22016, 32768, 32, None),
        tied=False,
        read=functools.partial(rules.read_qwen, architecture="qwen2"),
        write=rules.write_qwen,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _llama_keys(151936, 22016, 32768, 32, 128),
        tied=False,
        read=functools.partial(rules.read_qwen, architecture="llama", qk_norm=True),
        write=rules.write_qwen,
        fixed={"attention_bias": False},
    ),
    "gpt_neox": Family(
        "GPTNeoXForCausalLM",
        {
            "n_vocab": ("vocab_size", 50432),
            "n_positions": ("max_position_embeddings", 2048),
            "n_embd": ("hidden_size", 6144),
            "n_layer": ("num_hidden_layers", 44),
            "n_head": ("num_attention_heads", 64),
            "n_inner": ("intermediate_size", 24576),
            "activation_function": ("hidden_act", "gelu"),
            "norm_epsilon": ("layer_norm_eps", 1e-5),
            "parallel_residual": ("use_parallel_residual", True),
        },
        tied=False,
        read=lambda stored: rotary.read_neox(stored) | {"architecture": "gpt_neox"},
        write=rotary.write_neox,
        dropouts={"attn_dropout": "attention_dropout", "res_dropout": "hidden_dropout"},
        fixed={"attention_bias": True},
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _gemma_keys(256000, 8192, 30.0) | {"attention_softcap": ("attn_logit_softcapping", 50.0)},
        tied=True,
        read=rules.read_gemma2,
        write=lambda settings: rotary.write(settings) | rules.write_gemma(settings),
        fixed=_GEMMA_FIXED,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _gemma_keys(262208, 131072, None),
        tied=True,
        read=rules.read_gemma3,
        write=lambda settings: rotary.write_by_layer(settings) | rules.write_gemma(settings),
        # transformers has this key for Gemma 3, and does not apply it.
        fixed=_GEMMA_FIXED | {"attn_logit_softcapping": None},
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _llama_keys(32000, 14336, 131072, 8, None, norm_epsilon=1e-5),
        tied=False,
        read=rules.read_mixtral,
        write=rules.write_mixtral,
        fixed={"router_jitter_noise": 0.0},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _llama_keys(151936, 6144, 32768, 4, None, n_embd=2048, n_layer=24),
        tied=False,
        read=rules.read_qwen3_moe,
        write=rules.write_qwen3_moe,
        fixed={"attention_bias": False, "use_sliding_window": False},
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        _llama_keys(128256, 11008, 32768, 4, None, n_embd=2048, n_layer=36, n_head=16),
        tied=True,
        read=rules.read_smollm3,
        write=rules.write_smollm3,
        fixed={"use_sliding_window": False},
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        _llama_keys(32064, 8192, 4096, None, None, n_embd=3072, norm_epsilon=1e-5),
        tied=False,
        read=rules.read_phi3,
        write=rules.write_phi3,
        dropouts={"attn_dropout": "attention_dropout", "res_dropout": "resid_pdrop"},
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        _llama_keys(50304, 11008, 2048, None, None, norm_epsilon=1e-5),
        tied=False,
        read=lambda stored: rotary.read(stored) | {"architecture": "olmo2"},
        write=rotary.write,
        fixed={"attention_bias": False},
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM",
        _llama_keys(248320, 12288, 32768, 4, 256, n_head=16),
        tied=False,
        read=rules.read_qwen3_5,
        write=rules.write_qwen3_5,
        fixed={"attention_bias": False, "attn_output_gate": True},
    ),
}
WRAPPERS = {"gemma3": Wrapper("gemma3_text", tied=True), "qwen3_5": Wrapper("qwen3_5_text", tied=False)}
