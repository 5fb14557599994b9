"""The ways to say how long a run is."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from hosts import finish, private_network
from support import command, metrics_of, random_input_fn, small, text_config, text_config_file

from gpt_mesh import Config, Estimator, InputError
from gpt_mesh.inputs import Inputs
from gpt_mesh.training import clock, preflight
from gpt_mesh.training.hooks import deadline
from gpt_mesh.training.trainer import Trainer


def forty_sequences(**overrides):
    """640 bytes and an end-of-text: 40 sequences of 16, or 10 batches."""
    Path("text.txt").write_text("0123456789" * 64)
    return text_config("run", datasets="text.txt", eval_datasets="text.txt", eval_steps=0).replace(
        **overrides
    )


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({"train_tokens": 640}, 10),
        ({"train_tokens": 641}, 11),
        ({"train_epochs": 3}, 30),
        ({"train_epochs": 0.1}, 1),
        ({"train_epochs": 0.25}, 3),
        ({"train_epochs": 2, "train_batch_tokens": 160}, 8),
    ],
)
def test_a_length_becomes_the_first_step_that_reaches_it(length, steps):
    assert preflight.step_config(Inputs.of(forty_sequences(**length))).run.train_steps == steps


def test_an_epoch_of_pairs_counts_their_sequences_and_not_their_tokens():
    Path("pairs.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 8)
    config = text_config("run", datasets="pairs.jsonl", pack_examples=False, train_epochs=3)
    assert preflight.step_config(Inputs.of(config)).run.train_steps == 3 * 8 // 4


def test_any_length_given_as_an_override_replaces_the_others():
    config = Config.load("tiny", train_epochs=2).replace(train_tokens=5)
    assert config.train_epochs is None and "train_steps" not in config.given
    assert config.replace(train_steps=7).train_tokens is None
    with pytest.raises(InputError, match="train_steps and train_epochs both set"):
        Config.load("tiny", train_steps=1, train_epochs=1)


def test_the_schedule_follows_the_length_and_what_is_done_counts_when_the_batch_changes(capsys):
    config = forty_sequences(train_epochs=0.4, lr_decay="linear", lr_final_fraction=0)
    run = Estimator(config).train()
    assert metrics_of(run, "lr") == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert json.loads(Path("run/run.json").read_text())["config"]["train_steps"] == 4
    Estimator(config).train()
    assert "at step 4 already. To train on, raise train_epochs" in capsys.readouterr().err
    for length in {"train_epochs": 1}, {"train_tokens": 640}:  # 16 sequences are done, and 24 are left.
        assert preflight.train_steps(Inputs.of(config.replace(train_batch_size=8, **length))) == 4 + 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_epochs": 1, "overfit_batch": True}, "train_epochs: overfit_batch"),
        ({"train_epochs": 1e9}, "train_epochs: takes 10,000,000,000 steps"),
        ({"train_epochs": 0}, "train_epochs: must be at least"),
        ({"max_hours": 0}, "max_hours: must be at least"),
        ({"early_stopping": 2}, "early_stopping: eval_steps=0"),
        ({"early_stopping": 2, "eval_steps": 1}, "early_stopping: .*Set steps_per_eval"),
    ],
)
def test_a_budget_that_cannot_act_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Estimator(forty_sequences(**settings)).train()


@pytest.mark.parametrize(("key", "message"), [("train_epochs", "input_fn"), ("early_stopping", "held-out")])
def test_budgets_that_need_data_are_refused_with_an_input_fn_alone(key, message):
    with pytest.raises(InputError, match=f"{key}: .*{message}"):
        Estimator(small(**{key: 1})).train(random_input_fn)


def test_max_hours_counts_from_the_commands_start_and_the_same_command_goes_on(monkeypatch, capsys):
    now, finish_call, check = [0.0], Trainer.finish, preflight.check

    def taking(minutes, function):
        return lambda *given, **named: now.append(now[-1] + 60 * minutes) or function(*given, **named)

    for module in clock, deadline:
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: now[-1]}))
    monkeypatch.setattr(preflight, "check", taking(12, check))  # Once before `train`, and once in it.
    monkeypatch.setattr(Trainer, "finish", taking(10, finish_call))
    config = text_config_file("run", max_hours=1, train_steps=6, eval_steps=0)
    status, _, err = command(capsys, "train", config)
    assert (status, now[-1]) == (1, 54 * 60) and "Stopped in time for max_hours=1" in err
    assert Path("run/checkpoint-00000003/checkpoint.json").exists()
    status, _, err = command(capsys, "train", config)
    assert status == 0 and "Stopped" not in err and list(metrics_of("run", "step")) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("step", "is_near"), [(8, False), (9, True)])
def test_max_hours_leaves_time_for_an_evaluation_that_it_has_yet_to_see(one_device, step, is_near):
    trained = one_device.run().run.state
    config = trained.config.replace(max_hours=1, steps_per_eval=10, eval_steps=200)
    hook = deadline.Deadline(
        SimpleNamespace(config=config, mesh=trained.mesh, trainer=trained.trainer, variables={}),
        clock.start(),
    )
    for done in step - 1, step:  # A step takes a minute, so 200 batches would take over an hour.
        hook.after_step({"step": done, "tokens_per_second": 64 / 60})
    assert hook.asks_to_stop() == is_near


@pytest.mark.long
def test_hosts_agree_on_the_best_and_stop_together_when_time_is_up():
    config = text_config_file("run", train_steps=10**6, max_hours=0.02, steps_per_eval=50)
    with private_network() as network:
        (_, err), _ = finish(network.start_two("train", config), status=1)
    assert "Stopped in time" in err and "Best: run/" in err
    assert Path(f"run/checkpoint-{len(metrics_of('run')):08d}/checkpoint.json").exists()
