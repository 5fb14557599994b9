"""The lines with which a run says what it is about to do."""

import math

from gpt_mesh.checkpoint.hugging_face.config import config_of
from gpt_mesh.config import Config
from gpt_mesh.config.objective import PROMPTS
from gpt_mesh.errors import InputError
from gpt_mesh.inputs import Inputs
from gpt_mesh.planning import advice
from gpt_mesh.planning.plan import Plan


def describe(inputs: Inputs, plan: Plan, has_input_fn: bool, step: int, last_step: int) -> str:
    config = inputs.config
    tokens, tokenizer, source = (
        config.batch_size * config.model.n_ctx,
        inputs.data.tokenizer_if_known(),
        inputs.source,
    )
    micro = f" in {plan.batching.count} micro-batches" if plan.batching.count > 1 else ""
    micro += " side by side" * plan.batching.concurrent
    origin = f", resuming at step {step}" if step else f", from {source.path}" if source else ""
    trained = sum(math.prod(parameter.shape) for parameter in plan.graph.trained.values())
    trains = f", of which {trained:,} train" if trained < plan.estimate.parameters else ""
    sequences = (last_step - step) * config.batch_size
    epochs = "" if has_input_fn else f", {sequences / inputs.data.corpus.sequences_per_epoch:,.2f} epochs"
    warmup = f"; warm-up to step {config.optimizer.warmup_steps:,}" * (step < config.optimizer.warmup_steps)
    batch = f"{config.batch_size} x {config.model.n_ctx} tokens{micro}, {(last_step - step) * tokens:,} tokens in all"
    if (declared := config.model.declaration).has_groups:
        batch = f"{config.batch_size} {declared.records}, packed into rows of {config.model.n_ctx} tokens"
    lines = {
        "devices": f"{plan.hardware.name}, {plan.precision}",
        "mesh": f"{plan.layout.mesh_shape}, layout {str(plan.layout) or 'none'}",
        "model": f"{config.run.init_from or config.name}, {plan.estimate.parameters:,} parameters{trains}",
        "data": ("input_fn" if has_input_fn else inputs.data.corpus.description)
        + (f"; tokenizer {tokenizer.name}" if tokenizer else ""),
        "learns": _learns(config),
        "steps": f"{last_step - step:,} of {batch}{epochs}{warmup}",
        "rate": config.run.init_from and _rate(config),
        "saves": config.run.init_from and _saves(inputs),
        "folder": config.model_path + origin,
        "export": _export(config),
        "speed": advice.cost_of_determinism(plan),
    }
    return "\n".join(f"{label:8} {text}" for label, text in lines.items() if text)


def _learns(config: Config) -> str | None:
    model, declared = config.model, config.model.declaration
    parts = [f"by the objective {config.objective}"] * bool(declared.has_groups or declared.companion)
    if declared.records == PROMPTS:
        most = min(model.rollout_tokens, model.n_ctx)
        names = " + ".join(name for name, _ in model.rewards)
        parts.append(f"{names}, for {model.rollouts} replies of up to {most} tokens to each prompt")
    if declared.companion:
        parts.append(f"{declared.companion} {config[declared.companion] or 'the model without its adapters'}")
    return "; ".join(parts)


def _rate(config: Config) -> str:
    settings = config.optimizer
    decay = "constant" if settings.lr_decay == "none" else f"{settings.lr_decay} decay"
    return f"{settings.lr:g} for {settings.opt_name}, {decay}"


def _saves(inputs: Inputs) -> str:
    run = inputs.config.run
    saves = f"every {run.steps_per_checkpoint:,} steps" if run.steps_per_checkpoint else "at the end"
    if run.eval_steps and run.eval_interval and inputs.data.has_held_out:
        return f"{saves}; evaluates every {run.eval_interval:,}"
    return saves


def _export(config: Config) -> str | None:
    """Nobody should find out only after the run that transformers cannot load the model."""
    try:
        config_of(config.model)
    except InputError as error:
        return str(error)
    return None
