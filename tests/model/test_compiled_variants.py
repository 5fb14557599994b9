"""Linear attention, experts and Muon in the forms that accelerators run."""

import numpy as np
import pytest
from model.variants import EXPERTS
from support import TWO_BY_TWO, assert_same_run, metrics_of, trained

ALL = {
    "attention_types": ["linear"],
    **EXPERTS,
    "moe_layers": [0],
    "opt_name": "muon",
    "lr": 0.003,
}
SPLIT = {**TWO_BY_TWO, "layout": "batch:x,experts:x,heads:y,expert_hidden:y", "tokens_per_mb_per_replica": 16}


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    return trained(**ALL, model_path=str(tmp_path_factory.mktemp("cpu")))


@pytest.mark.long
@pytest.mark.parametrize("placement", [{"tokens_per_mb_per_replica": 32}, SPLIT], ids=["one", "four"])
def test_the_step_and_the_samples_of_gpus_follow_the_cpu(on_the_cpu, as_gpus, placement):
    expected = on_the_cpu.predict("To be", max_new_tokens=6)
    as_gpus()
    run = trained(**ALL, **placement)
    assert_same_run(run, on_the_cpu)
    assert run.predict("To be", max_new_tokens=6) == expected


def test_the_step_of_a_tpu_follows_the_cpu(on_the_cpu):
    assert_same_run(trained(**ALL, **SPLIT, device="xla-cpu"), on_the_cpu)


def test_bfloat16_follows_float32(on_the_cpu):
    run = trained(**ALL, precision="bfloat16")
    for key in "loss", "grad_norm":
        np.testing.assert_allclose(metrics_of(run, key), metrics_of(on_the_cpu, key), rtol=0.03)
