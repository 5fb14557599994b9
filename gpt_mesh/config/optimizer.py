"""The settings of the optimizer and of its schedule."""

from dataclasses import dataclass

from gpt_mesh.config.declare import setting


@dataclass(frozen=True)
class OptimizerSettings:
    opt_name: str = setting(
        "adam",
        "`adam` is gpt-neo's, without bias correction; `adamw` is PyTorch's; `muon` takes the layers' matrices "
        "and leaves the rest to `adamw`.",
        choices=("adam", "adamw", "adafactor", "muon"),
    )
    beta1: float = setting(
        0.9, "Decay of the first moment; with `adafactor`, 0 stores none.", least=0, below=1
    )
    beta2: float = setting(0.999, "Decay of Adam's second moment.", least=0, below=1)
    epsilon: float = setting(1e-6, "Added to the root of Adam's second moment.", least=0)
    muon_momentum: float = setting(0.95, "Decay of Muon's Nesterov momentum.", least=0, below=1)
    ada_epsilon1: float = setting(1e-30, "Added to Adafactor's squared gradient.", least=0)
    ada_epsilon2: float = setting(1e-3, "The least scale of a parameter in Adafactor's step size.", least=0)
    weight_decay: float = setting(0.0, "Decoupled weight decay.", least=0)
    gradient_clipping: float | None = setting(
        1.0, "The largest gradient norm; null or 0 is no limit.", least=0
    )
    log_grads: bool = setting(
        False, "Add each parameter's gradient norm to the metrics, as `grad_norm/NAME`."
    )

    lr: float = setting(6e-4, "The peak learning rate.", least=0)
    embedding_lr_factor: float = setting(
        1.0,
        "Multiplies the rate of the token embedding, also as a tied head, and of n-gram embeddings.",
        least=0,
    )
    lr_decay: str = setting("none", "How the rate falls.", choices=("none", "cosine", "linear", "wsd"))
    lr_decay_end: int | None = setting(
        None, "The step at which decay ends; when absent, `train_steps`.", least=0
    )
    lr_final_fraction: float = setting(
        0.1, "The rate at the end of decay, as a fraction of `lr`.", least=0, most=1
    )
    lr_decay_fraction: float = setting(
        0.2, "With `wsd`, the last part of the run in which the rate falls.", least=0, most=1
    )
    warmup_steps: int = setting(0, "Steps over which the rate rises.", least=0)
