"""Checks that a checkpoint can be resumed on this model."""

from collections.abc import Container

from stepfuse.actors.checkpoints.checkpoint import Checkpoint, Mismatch, damaged
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.prompts import check_ids
from stepfuse.config.errors import loggable_refusal


def check_checkpoint(checkpoint: Checkpoint, model: ModelInfo, adapters: Container[str]) -> None:
    """Raises RequestError unless it would give here what it would have given where it began."""
    scheme = model.kv_scheme
    if checkpoint.model != model.fingerprint:
        problem = (
            "the generation began on another model, or with another model.quantize, "
            "model.activations or model.rope_scaling"
        )
        raise Mismatch(problem, "checkpoint")
    if checkpoint.kv_scheme != scheme:
        problem = (
            f"the generation began with the KV scheme {checkpoint.kv_scheme}, and not {scheme}"
        )
        raise Mismatch(problem, "checkpoint")
    if any(plan.adapter and plan.adapter not in adapters for plan in checkpoint.plans):
        raise Mismatch("the generation began with an adapter that isn't mounted", "checkpoint")
    if not checkpoint.plans or sum(plan.n for plan in checkpoint.plans) != len(checkpoint.choices):
        raise damaged("it has the wrong number of choices")
    owners = (plan for plan in checkpoint.plans for _ in range(plan.n))
    for plan, done in zip(owners, checkpoint.choices, strict=True):
        if bool(plan.denoising) == (model.context == "causal"):
            raise damaged("it has another method than the model")
        if plan.tools and plan.reply and not plan.reply.calls:
            raise damaged("it has tools, and no syntax for their calls")
        if max(1, len(done.tokens)) > plan.room(model.max_context):
            problem = f"the generation is longer than the context, {model.max_context} tokens"
            raise loggable_refusal(problem, "checkpoint", "context_length_exceeded")
        scored = len(done.tokens) if plan.sampling.logprobs is not None else 0
        if len(done.logprobs) != scored or len(done.tokens) > plan.max_tokens:
            raise damaged("its lengths don't agree")
        for ids in (
            *(plan.prompt, plan.suffix, plan.prediction, plan.sampling.logit_bias),
            *(plan.eos, plan.stop_tokens, done.tokens, done.logprobs.ids, done.prompt_logprobs.ids),
        ):
            check_ids(ids, model, "checkpoint")
