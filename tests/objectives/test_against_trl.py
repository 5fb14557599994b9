"""Five steps of preferences, rewards and distillation, beside TRL's from the same start."""

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from arithmetic import REWARD, chats, config, pairs, save_base, vowels
from support import metrics_of
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from gpt_mesh import Estimator, register_reward
from gpt_mesh.objectives.reward import Reward

THEIRS = {
    "output_dir": "theirs",
    "max_steps": 5,
    "learning_rate": 0.003,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "report_to": [],
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "disable_tqdm": True,
}


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if "loss" in line]


def five_steps(model, loss_at):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.003, weight_decay=0), []
    for step in range(5):
        optimizer.zero_grad()
        (loss := loss_at(step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("loss", ["sigmoid", "ipo"])
def test_preferences_give_the_losses_of_trls_trainer(loss):
    save_base()
    ours = Estimator(config(pairs(), preference_loss=loss, preference_beta=0.5)).train()
    options = trl.DPOConfig(loss_type=loss, beta=0.5, per_device_train_batch_size=4, **THEIRS)
    theirs = trl.DPOTrainer("base", args=options, train_dataset=datasets.Dataset.from_list(pairs()))
    theirs._get_train_sampler = torch.utils.data.SequentialSampler
    theirs.train()
    assert metrics_of(ours, "loss") == pytest.approx(logged(theirs, "loss"), abs=1e-4)
    assert np.ptp(metrics_of(ours, "loss")) > 0.1
    if loss == "sigmoid":
        assert metrics_of(ours, "reward_margin") == pytest.approx(logged(theirs, "rewards/margins"), abs=1e-3)
        assert metrics_of(ours, "reward_accuracy")[1:] == pytest.approx(
            logged(theirs, "rewards/accuracies")[1:]
        )


def test_simpo_equals_plain_pytorch():
    model = save_base()
    ours = Estimator(config(pairs(), preference_loss="simpo", preference_beta=2.0)).train()

    def score(prompt, reply):
        ids = torch.tensor([[*prompt.encode(), *reply.encode(), 256]])
        return -model(ids, labels=torch.where(torch.arange(ids.shape[1]) < len(prompt), -100, ids)).loss

    def loss_at(step):
        some = pairs()[step % 2 * 4 :][:4]
        margins = torch.stack(
            [score(x["prompt"], x["chosen"]) - score(x["prompt"], x["rejected"]) for x in some]
        )
        return -torch.nn.functional.logsigmoid(2.0 * margins - 0.5).mean()

    assert metrics_of(ours, "loss") == pytest.approx(five_steps(model, loss_at), abs=1e-4)


@pytest.mark.parametrize(("kl_weight", "temperature"), [(0.0, 1.0), (0.5, 0.7)])
def test_rewards_give_the_losses_of_trls_trainer_on_the_same_rollouts(kl_weight, temperature, monkeypatch):
    save_base()
    register_reward("vowels")(vowels)
    drawn, groups = [], Reward.groups
    monkeypatch.setattr(Reward, "groups", lambda self, *given: drawn.append(given) or groups(self, *given))
    prompts = [{"prompt": record["prompt"]} for record in pairs()]
    ours = Estimator(config(prompts, **REWARD, kl_weight=kl_weight, rollout_temperature=temperature)).train()
    rewards = [[one.reward for one in group] for _, step in drawn for group in step]
    assert {len(set(group)) > 1 for group in rewards} == {True, False}

    def replay(texts, trainer):
        ids, rollouts = drawn[trainer.state.global_step]
        assert texts == [bytes(one.tolist()).decode() for one in ids for _ in range(4)]
        replies = [one for group in rollouts for one in group]
        found = {"completion_ids": [x.ids for x in replies], "logprobs": [x.logprobs for x in replies]}
        return found | {"prompt_ids": [list(text.encode()) for text in texts]}

    shape = {"num_generations": 4, "per_device_train_batch_size": 16, "shuffle_dataset": False}
    options = trl.GRPOConfig(beta=kl_weight, temperature=temperature, **shape, **THEIRS)
    data = datasets.Dataset.from_list(prompts)
    theirs = trl.GRPOTrainer("base", vowels, options, data, rollout_func=replay)
    theirs.train()
    for key, tolerance in {"loss": 1e-4, "reward": 1e-6, "grad_norm": 1e-3}.items():
        assert metrics_of(ours, key) == pytest.approx(logged(theirs, key), abs=tolerance), key
    assert 0 < metrics_of(ours, "sampler_gap").max() < 1e-4


@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (1.0, 2.0), (0.3, 0.7)])
def test_distillation_gives_trls_losses_from_a_teacher_of_another_family(beta, temperature):
    student = save_base()
    shape = {"architecture": "gemma2", "n_embd": 48, "n_head": 3, "logit_softcap": 2.0, "n_vocab": 300}
    teacher = save_base("teacher", 1, **shape).requires_grad_(False)
    teacher.set_attn_implementation("eager")
    keys = {"teacher": "teacher", "distill_beta": beta, "distill_temperature": temperature}
    ours = Estimator(config(chats(), **keys, pack_examples=False)).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")

    def loss_at(step):
        some = [record["messages"] for record in chats()[step % 2 * 4 :][:4]]
        batch = tokenizer.apply_chat_template(some, padding=True, return_tensors="pt")
        starts = torch.tensor([[len(f"u:{chat[0]['content']}.a:")] for chat in some])
        counts = (batch["attention_mask"] * (torch.arange(batch["input_ids"].shape[1]) >= starts))[:, 1:]
        hidden = (one.model(batch["input_ids"][:, :-1]).last_hidden_state for one in (student, teacher))
        heads = student.lm_head.weight, teacher.lm_head.weight[:257]
        return _chunked_divergence_loss(
            *hidden, *heads, counts, beta, teacher_final_logit_softcapping=2.0, temperature=temperature
        )[0]

    assert metrics_of(ours, "loss") == pytest.approx(five_steps(student, loss_at), abs=1e-4)
