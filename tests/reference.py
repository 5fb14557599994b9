"""The same GPT in plain PyTorch and float64. It shares only parameter names with the product."""

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": F.gelu,
    **{
        name: getattr(F, name)
        for name in ("relu", "silu", "sigmoid", "tanh", "selu", "elu", "softplus", "mish")
    },
}


def ngram_rows(ids, documents, order, size):
    """The hash that docs/checkpoints.md gives, in Python's integers."""

    def row(text, parts, at):
        state = 0
        for i in range(at, at - order, -1):
            state = (state + (text[i] if i >= 0 and parts[i] == parts[at] else -1) * 0x9E3779B9) % 2**32
            for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
                state = (state ^ state >> shift) * factor % 2**32
        return (state - (state >> 31 << 32)) % size

    pairs = zip(ids.tolist(), documents.tolist(), strict=True)
    return torch.tensor([[row(text, parts, at) for at in range(len(text))] for text, parts in pairs])


class Reference:
    def __init__(self, config, weights):
        self.config, self.neo = config, config.architecture == "gpt_neo"
        self.weights = {
            name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in weights.items()
        }

    def dense(self, x, name):
        y = x @ self.weights[f"{name}/weight"].reshape(x.shape[-1], -1)
        return y + self.weights[f"{name}/bias"].flatten() if f"{name}/bias" in self.weights else y

    def norm(self, x, name, kind=None):
        config = self.config
        kind = kind or (
            "rezero"
            if config.rezero
            else "scale"
            if config.scalenorm
            else "rms"
            if config.rmsnorm
            else "layer"
        )
        if kind == "rezero":
            return x
        norm = F.layer_norm if kind == "layer" or (kind == "scale" and self.neo) else F.rms_norm
        return norm(x, x.shape[-1:], eps=config.norm_epsilon) * self.weights[
            f"{name}/gain"
        ] + self.weights.get(f"{name}/bias", 0)

    def mlp(self, x, name):
        activation, hidden = ACTIVATIONS[self.config.activation_function], self.dense(x, f"{name}/in")
        hidden = (
            hidden * activation(self.dense(x, f"{name}/gate")) if self.config.mlp_glu else activation(hidden)
        )
        return self.dense(hidden, f"{name}/out")

    def experts(self, x, name):
        """Every expert on every token, and then all but two are given no weight."""
        config, weights = self.config, self.weights
        probabilities = (x @ weights[f"{name}/router"]).softmax(-1)
        best = probabilities.topk(2)
        shares = torch.zeros_like(probabilities).scatter(-1, best.indices, best.values)
        load, count = (shares > 0).double().mean(1) / 2, shares.shape[-1]
        self.penalty += config.model.experts.moe_loss_coef * count * (load * probabilities.mean(1)).sum(-1)
        activation, hidden = (
            ACTIVATIONS[config.moe_activation],
            x[:, None] @ weights[f"{name}/experts/in/weight"],
        )
        if config.mlp_glu:
            hidden = hidden * activation(x[:, None] @ weights[f"{name}/experts/gate/weight"])
        outputs = (hidden if config.mlp_glu else activation(hidden)) @ weights[f"{name}/experts/out/weight"]
        return torch.einsum("besd,bse->bsd", outputs, shares / shares.sum(-1, keepdim=True))

    def rotary(self, x):
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[2])[:, None] / self.config.rotary_base ** (
            torch.arange(half).double() / half
        )
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def attention(self, x, name, kind, documents):
        config, (batch, length, _) = self.config, x.shape
        size = config.head_size or config.n_embd // config.n_head
        q, k, v = (
            self.dense(x, f"{name}/{part}").reshape(batch, length, -1, size).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        if config.qk_norm:
            q, k = self.norm(q, f"{name}/query_norm", "rms"), self.norm(k, f"{name}/key_norm", "rms")
        if config.rotary_emb:
            q, k = self.rotary(q), self.rotary(k)
        seen = documents[:, None, :, None] == documents[:, None, None, :]
        if not config.mlm_training:
            seen = seen.tril()
        if kind == "local":
            seen = seen.triu(1 - config.local_attention_radius).tril(config.local_attention_radius)
        if kind == "global" and config.num_mem_kv:
            k = torch.cat([self.weights[f"{name}/memory_keys"].expand(batch, -1, -1, -1), k], 2)
            v = torch.cat([self.weights[f"{name}/memory_values"].expand(batch, -1, -1, -1), v], 2)
            seen = F.pad(seen, (config.num_mem_kv, 0), value=True)
        if kind == "linear":
            k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
            if config.mlm_training:
                y = q.softmax(-1) / (seen.double() @ k.exp()) @ k.exp().transpose(2, 3) * seen @ v
            else:
                scores = q.softmax(-1) @ k.exp().transpose(2, 3) * seen
                y = scores @ v / (scores.sum(-1, keepdim=True) + 1e-6)
        else:
            y = F.scaled_dot_product_attention(
                q, k, v, seen, scale=None if config.scale_attention else 1.0, enable_gqa=True
            )
        return self.dense(y.transpose(1, 2).reshape(batch, length, -1), f"{name}/output")

    def block(self, x, index, documents):
        config, kind = self.config, (self.config.attention_types or ["global"] * self.config.n_layer)[index]
        name, share = (
            "layer_shared" if config.share_parameters else f"layer_{index}",
            0.5 if config.macaron else 1.0,
        )

        def gain(part):
            return self.weights.get(f"{name}/{part}_gain", 1.0)

        if config.macaron:
            x = x + share * gain("macaron") * self.mlp(
                x if self.neo else self.norm(x, f"{name}/macaron_norm"), f"{name}/macaron"
            )
        if kind != "none":
            x = x + gain("attention") * self.attention(
                self.norm(x, f"{name}/attention_norm"), f"{name}/attention", kind, documents
            )
        elif self.neo:
            x = x + gain("attention") * x
        mlp = self.experts if index in (config.moe_layers or ()) else self.mlp
        return x + share * gain("mlp") * mlp(self.norm(x, f"{name}/mlp_norm"), f"{name}/mlp")

    def logits(self, ids, eos_id=None, documents=None):
        """`documents` numbers each token's document. Without it, one starts at each `eos_id`."""
        config, weights, ids = self.config, self.weights, torch.tensor(ids).long()
        self.penalty = torch.zeros(len(ids), dtype=torch.float64)
        x, positions = weights["token_embedding"][ids], torch.arange(ids.shape[1])
        if documents is None:
            documents = (ids == (-1 if eos_id is None else eos_id)).cumsum(1)
        if config.restart_positions:  # The earlier tokens of the same document.
            positions = (documents[:, :, None] == documents[:, None, :]).tril(-1).sum(2)
        if config.axial_pos_emb:
            x = (
                x
                + ((weights["axial_embedding_0"][:, None] + weights["axial_embedding_1"]) / 2).flatten(0, 1)[
                    positions
                ]
            )
        elif not config.rotary_emb:
            x = x + weights["position_embedding"][positions]
        for order, size in enumerate(config.ngram_embeddings or (), 2):
            x = x + weights[f"{order}gram_embedding"][ngram_rows(ids, documents, order, size)]
        for index in range(config.n_layer):
            x = self.block(x, index, documents)
        if not (self.neo and config.no_weight_tie):
            x = self.norm(x, "final_norm", "rms" if config.rmsnorm else "layer")
        return x @ weights["output/weight" if config.no_weight_tie else "token_embedding"].T + weights.get(
            "output/bias", 0
        )

    def backward(self, ids, counted=None, eos_id=None):
        """Returns the mean cross-entropy, and leaves the objective's gradient on the weights."""
        logits = self.logits(ids[:, :-1], eos_id)
        counted = torch.ones(logits.shape[:2]) if counted is None else torch.tensor(counted)
        losses = F.cross_entropy(logits.transpose(1, 2), torch.tensor(ids[:, 1:]).long(), reduction="none")
        objective = losses + self.config.z_loss * logits.logsumexp(-1) ** 2 + self.penalty[:, None]
        ((objective * counted).sum() / counted.sum()).backward()
        return ((losses * counted).sum() / counted.sum()).item()

    def values(self):
        return {name: x.detach().numpy() for name, x in self.weights.items()}

    def gradients(self):
        return {name: x.grad.numpy() for name, x in self.weights.items()}
