"""From a stored model, through fine-tuning, to another tool."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from support import metrics_of, random_input_fn, small, trained

from gpt_mesh import Config, Estimator
from gpt_mesh.checkpoint import native


def test_fine_tuning_a_checkpoint_saved_at_step_362_000_takes_100_steps_with_a_fresh_schedule():
    old = Path(native.folder_of(trained().config.model_path, 3)).rename("checkpoint-00362000")
    manifest = json.loads((old / native.MARKER).read_text())
    manifest["progress"]["step"] = 362_000
    (old / native.MARKER).write_text(json.dumps(manifest | {"checksum": native.checksum(manifest)}))
    before = Estimator.load(old, eval_batch_size=4).evaluate(random_input_fn, steps=1)["loss"]
    config = small(init_from=old, train_steps=100, warmup_steps=10, lr_decay="linear", lr_final_fraction=0)
    lines = metrics_of(Estimator(config).train(random_input_fn))
    assert [line["step"] for line in lines] == list(range(1, 101))
    assert lines[0]["loss"] == pytest.approx(before, abs=1e-5)
    rates = [line["lr"] for line in lines]
    assert rates[0] == pytest.approx(0.001, rel=0.02) and rates[9] > 0.009 and rates[-1] < 0.0002


def test_a_model_fine_tuned_on_pairs_answers_its_prompts_here_and_in_transformers():
    Estimator(small()).export("base")
    pairs = {"ab?": "yes", "cd?": "no"}
    lines = [json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in pairs.items()]
    Path("pairs.jsonl").write_text("\n".join(lines * 20))
    Estimator.load("base", datasets="pairs.jsonl", train_steps=100, train_batch_size=4, lr=0.01).train()
    tuned = Estimator.load("runs/base")
    assert [result["text"] for result in tuned.predict(list(pairs), temperature=0)] == list(pairs.values())
    tuned.export("tuned")
    model = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    assert model.generate(torch.tensor([list(b"ab?")]), max_new_tokens=9)[0].tolist() == [*b"ab?yes", 256]


def test_init_from_keeps_the_optimizer_and_the_objective_of_the_architecture_that_a_config_names():
    Estimator(small(architecture="gpt_neo")).export("neo")
    Estimator(small()).export("gpt2")
    for values, expected in [
        ({"init_from": "neo", "architecture": "gpt2"}, ("gpt_neo", "adamw", 0)),
        ({"init_from": "gpt2", "architecture": "gpt_neo"}, ("gpt2", "adam", 1e-4)),
        ({"init_from": "gpt2"}, ("gpt2", "adamw", 0)),
    ]:
        config = Estimator(Config(values)).config
        assert (config.architecture, config.opt_name, config.z_loss) == expected
