import math

import numpy as np
import pytest
import torch
from reference import Reference
from support import metrics_of, random_ids, relative_error, small, trained, weights_of

from gpt_mesh import Estimator
from gpt_mesh.config import OptimizerSettings
from gpt_mesh.optim import learning_rate


def follow(config, step):
    """Our three steps, and the same with `step(reference, number)` on clipped gradients."""
    reference = Reference(config, weights_of(Estimator(config)))
    before = {name: x.copy() for name, x in reference.values().items()}
    losses, norms = [], []
    for number, ids in enumerate(np.split(random_ids(512, 17)[:12], 3), 1):
        for weight in reference.weights.values():
            weight.grad = None
        losses.append(reference.backward(ids))
        norms.append(
            torch.nn.utils.clip_grad_norm_(reference.weights.values(), config.gradient_clipping).item()
        )
        with torch.no_grad():
            step(reference, number)
    run = trained(**config.given)
    np.testing.assert_allclose(metrics_of(run, "loss"), losses, rtol=1e-5)
    np.testing.assert_allclose(metrics_of(run, "grad_norm"), norms, rtol=1e-4)
    assert min(norms) > config.gradient_clipping
    changes = [
        {name: x - before[name] for name, x in after.items() if "key/bias" not in name}
        for after in (weights_of(run), reference.values())
    ]
    assert relative_error(*changes) < 1e-3


@pytest.mark.parametrize("factor", [1, 3])
def test_adamw_is_pytorchs_with_a_rate_of_their_own_for_embeddings(factor):
    tables = {"embedding_lr_factor": factor, "ngram_embeddings": [31]} if factor != 1 else {}
    config, made = small(gradient_clipping=0.5, weight_decay=2.0, **tables), []

    def step(reference, number):
        if not made:
            groups = [
                {
                    "params": [x],
                    "weight_decay": 2.0 * name.endswith(("weight", "embedding")),
                    "lr": 0.01 * (factor if name in ("token_embedding", "2gram_embedding") else 1),
                }
                for name, x in reference.weights.items()
            ]
            made.append(torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8))
        made[0].step()

    follow(config, step)


def test_gpt_neos_adam_has_no_bias_correction_and_decays_the_final_norm():
    moments = {}

    def step(reference, number):
        for name, weight in reference.weights.items():
            m, v = moments.get(name, (0, 0))
            moments[name] = m, v = 0.9 * m + 0.1 * weight.grad, 0.999 * v + 0.001 * weight.grad**2
            is_spared = name.startswith("layer") and ("norm" in name or "bias" in name)
            weight -= 0.01 * (number - 1) / 4 * (m / (v.sqrt() + 1e-6) + (0 if is_spared else 2.0 * weight))

    follow(small(architecture="gpt_neo", gradient_clipping=0.5, weight_decay=2.0, warmup_steps=4), step)


@pytest.mark.parametrize("beta1", [0, 0.9])
def test_adafactor_is_that_of_transformers(beta1):
    from transformers.optimization import Adafactor

    matrices, made = {}, []

    def step(reference, number):
        for name, weight in reference.weights.items():
            rows = 32 if name.endswith("output/weight") else weight.shape[0]
            shape = (rows, -1) if name.endswith(("weight", "embedding")) else (-1,)
            matrices.setdefault(name, weight.detach().view(shape)).grad = weight.grad.reshape(shape)
        if not made:
            made.append(Adafactor(matrices.values(), lr=0.01, relative_step=False, beta1=beta1 or None))
        made[0].step()

    follow(small(opt_name="adafactor", beta1=beta1, gradient_clipping=0.5, weight_decay=0), step)


def test_cosine_decay_is_pytorchs_and_warm_up_multiplies_it():
    settings = OptimizerSettings(opt_name="adamw", lr=1.0, lr_decay="cosine", warmup_steps=4, lr_decay_end=20)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=0.1)
    for done in range(21):
        assert learning_rate(settings, 50, done) == pytest.approx(
            schedule.get_last_lr()[0] * min(1, (done + 1) / 4)
        )
        optimizer.step()
        schedule.step()
    assert learning_rate(settings, 50, 49) == pytest.approx(0.1)


def test_linear_and_wsd_decay():
    def rates(**settings):
        return [learning_rate(OptimizerSettings(lr=1.0, **settings), 10, done) for done in (0, 5, 8, 9, 10)]

    assert rates(lr_decay="linear") == pytest.approx([1, 0.55, 0.28, 0.19, 0.1])
    assert rates(lr_decay="wsd", lr_final_fraction=0) == pytest.approx([1, 1, 1, 0.5, 0])


@pytest.mark.parametrize("warmup_steps", [0, 10, 500])
@pytest.mark.parametrize("lr_decay", ["none", "cosine", "linear", "wsd"])
def test_the_rate_is_finite_whatever_the_warm_up(warmup_steps, lr_decay):
    settings = OptimizerSettings(opt_name="adamw", lr=1.0, lr_decay=lr_decay, warmup_steps=warmup_steps)
    assert all(
        math.isfinite(rate := learning_rate(settings, 10, done)) and 0 < rate <= 1 for done in range(12)
    )
