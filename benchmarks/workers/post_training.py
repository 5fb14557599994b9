"""One step a round of DPO or GRPO: ours, or with `parts` TRL's in so many micro-batches. All read the same records."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

from protocol import CASE, report, wait_for_round

WARM_UP, RANK, ROLLOUTS, ROLLOUT_TOKENS = 2, 8, 8, 128
_started = 0.0


def after_step(step: int) -> None:
    global _started
    if step >= WARM_UP:
        report(rate=3600 / (time.perf_counter() - _started))
        wait_for_round()
    _started = time.perf_counter()


def records() -> list[dict[str, Any]]:
    """A problem's rejected reply is the next one's answer."""
    problems = [json.loads(line) for line in Path(CASE.problems).read_text().splitlines()[:201]]
    found = []
    for problem, other in itertools.pairwise(problems):
        found.append({"prompt": [{"role": "user", "content": problem["question"]}]})
        for key, one in (
            {"chosen": problem, "rejected": other}.items() if CASE.objective == "preference" else ()
        ):
            found[-1][key] = [{"role": "assistant", "content": one["answer"]}]
    return found


def brevity(completions: list, **_: Any) -> list[float]:
    """It differs within every group, so that no side skips a backward pass."""
    return [-float(len(reply["content"])) for (reply,) in completions]


def ours() -> None:
    from gpt_mesh import Config, Estimator, Hook, register_reward
    from gpt_mesh.host import runtime
    from gpt_mesh.inputs import Inputs
    from gpt_mesh.planning.cores import dedicate_process

    class Rounds(Hook):
        def after_step(self, metrics: dict[str, Any]) -> None:
            after_step(metrics["step"])

    runtime.own_process()  # As the command does.
    register_reward("brevity")(brevity)
    Path("train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records()[:-1]))
    Path("test.jsonl").write_text(json.dumps(records()[-1]))
    keys = {"init_from": f"hf:{CASE.model}", "datasets": "train.jsonl", "lora_rank": RANK, "shuffle": False}
    keys |= {
        "train_batch_size": CASE.batch,
        "precision": CASE.precision,
        "eval_steps": 0,
        "eval_datasets": "test.jsonl",
    }
    if CASE.objective == "reward":
        keys |= {"reward": "brevity", "rollouts": ROLLOUTS, "rollout_tokens": ROLLOUT_TOKENS}
    config = Config.load("finetune", **keys, steps_per_checkpoint=0)
    dedicate_process(Inputs.of(config).config)
    Estimator(config).train(hooks=[Rounds()])


def theirs() -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class Rounds(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            after_step(state.global_step)

    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    options |= {"logging_strategy": "no", "disable_tqdm": True, "gradient_accumulation_steps": CASE.parts}
    options["model_init_kwargs"] = {"dtype": CASE.precision}
    common = {"train_dataset": datasets.Dataset.from_list(records()), "callbacks": [Rounds()]}
    common["peft_config"] = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    if CASE.objective == "preference":
        args = trl.DPOConfig(per_device_train_batch_size=CASE.batch // CASE.parts, **options)
        trainer = trl.DPOTrainer(CASE.model, args=args, **common)
        trainer._get_train_sampler = torch.utils.data.SequentialSampler
    else:
        options |= {
            "num_generations": ROLLOUTS,
            "max_completion_length": ROLLOUT_TOKENS,
            "shuffle_dataset": False,
        }
        args = trl.GRPOConfig(per_device_train_batch_size=CASE.batch * ROLLOUTS // CASE.parts, **options)
        trainer = trl.GRPOTrainer(CASE.model, brevity, args, **common)
    trainer.train()


(theirs if CASE.parts else ours)()
