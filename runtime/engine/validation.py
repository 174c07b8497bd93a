"""Refuses steps that make no sense. No MLX here."""

from stepfuse.runtime.engine.messages import Draft, MaskedSpan, Step
from stepfuse.runtime.engine.rows import Row


def unknown_token(message: Step | Draft, vocabulary: int) -> int | None:
    """Returns an id that has no embedding, if there is one. MLX would read past the table."""
    parts = [message.known]
    if isinstance(message, Step):
        parts += [message.proposed, message.masked_span.tokens if message.masked_span else ()]
    for tokens in filter(None, parts):
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < vocabulary:
                return token
    return None


def step_fault(row: Row, step: Step, border: int, most_proposed: int) -> str | None:
    """Returns the end of a sentence that says what is wrong with a step, if anything is."""
    if step.steps < 1 or (step.steps > 1 and (step.proposed or step.masked_span)):
        return "can be a burst only without proposals or a block"
    if step.draft and (step.proposed or step.masked_span):
        return "can ask for drafts only without proposals or a block"
    if step.next_masks and (step.draft or not step.masks):
        return "that follows a grammar needs its first mask, and can't ask for drafts"
    if step.masked_span:
        return _span_fault(row, step, step.masked_span)
    if 0 <= border - len(row.sequence.tokens) - len(step.known) < len(step.proposed):
        return "can't have proposals past composition.kv.quantized_kv_start"
    if max(len(step.proposed), step.draft) > most_proposed:
        return f"can't have more than {most_proposed} proposals"
    if len(step.masks) not in (0, len(step.proposed) + 1):
        return "needs one mask for each sampled position, or none"
    if step.score >= len(step.known):
        return "can't score its first known token"
    if step.score and row.open.sampling.logprobs is None:
        return "can't score tokens in a row without logprobs"
    return None


def _span_fault(row: Row, step: Step, masked_span: MaskedSpan) -> str | None:
    if step.proposed or step.score or step.ahead:
        return "with a block can't propose, score or run ahead"
    if len(step.known) % row.open.block_length:
        return "needs its known tokens in whole blocks"
    if not masked_span.masked or not all(
        0 <= at < len(masked_span.tokens) for at in masked_span.masked
    ):
        return "needs masked positions inside its block"
    if row.open.sampling.logprobs is None:
        return "with a block needs a row with logprobs, which are its confidence"
    return None
