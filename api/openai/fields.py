"""The request fields that chat and text completions share, and what becomes of all others."""

from typing import Any, Literal, TypeVar

from msgspec import Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.text.messages import joined_text
from stepfuse.api.bodies import Idle, adapter_for, fields_in
from stepfuse.api.openai import constraints
from stepfuse.config.errors import RequestError

INERT = {
    *("user", "metadata", "safety_identifier", "service_tier", "cache_control", "cache_prompt"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
"""Fields that can't change a reply."""

REFUSED: Idle = {
    # OpenAI's
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "store": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's, llama.cpp's and mlx-lm's
    **dict.fromkeys(("adapters", "lora", "draft_model", "chat_template", "documents"), ()),
    **dict.fromkeys(
        ("guided_whitespace_pattern", "grammar", "json_schema", "allowed_token_ids"), ()
    ),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "n_predict", "cache_salt"), ()),
    **dict.fromkeys(("repetition_context_size", "repeat_last_n", "num_draft_tokens"), ()),
    **dict.fromkeys(("stop_token_ids", "bad_words"), ([],)),
    **dict.fromkeys(("min_tokens", "mirostat", "xtc_probability", "dry_multiplier"), (0,)),
    **dict.fromkeys(("length_penalty", "repeat_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "echo"), (False,)),
    **dict.fromkeys(("continue_final_message", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    # SGLang's, which vllm-router adds to every request
    **dict.fromkeys(("no_stop_trim", "return_hidden_states"), (False,)),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning", "include_reasoning"), (True,)),
    # Each route's own, sent to the other
    **dict.fromkeys(("prompt", "messages", "top_logprobs", "chat_template_kwargs"), ()),
    "suffix": ("",),
    "reasoning_effort": ("none",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
}

# The runtime checks these, and they have the same names there.
PASSED = (
    *("n", "seed", "temperature", "top_p", "top_k", "min_p", "stop", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "fill", "denoising"),
)


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Prediction(Struct):
    type: Literal["content"]
    content: str | list[Any]


class Body(Struct, kw_only=True):
    model: str | None = None
    adapter: str | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[str, float] | None = None
    prediction: _Prediction | None = None


B = TypeVar("B", bound=Body)


def decode(raw: bytes, kind: type[B], runtime: Runtime) -> tuple[B, dict[str, Any]]:
    """A route's body, and the arguments for `Request` that both routes share."""
    fields = fields_in(
        raw, {*kind.__struct_fields__, *PASSED, *INERT, *constraints.FIELDS}, REFUSED
    )
    body = checked(fields, kind)
    cap = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    if fields.get(cap, 0) < 0:
        raise RequestError(f"{cap}: expected int >= 0", cap)
    shared = {name: fields[name] for name in PASSED if name in fields}
    return body, shared | {
        "max_tokens": fields.get(cap),
        "adapter": adapter_for(body.model, body.adapter, runtime),
        "logit_bias": _bias(body),
        "grammar": constraints.grammar_in(fields),
        "prediction": body.prediction
        and joined_text(body.prediction.content, "prediction.content", ""),
    }


def _bias(body: Body) -> dict[int, float] | None:
    try:
        return {int(token): bias for token, bias in (body.logit_bias or {}).items()}
    except ValueError:
        raise RequestError("logit_bias: its keys must be token ids", "logit_bias") from None
