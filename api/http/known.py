"""Every field that some API defines. A route refuses those that it doesn't serve."""

from typing import Any

INERT = {
    *("user", "metadata", "safety_identifier", "service_tier", "cache_control", "cache_prompt"),
    *("prompt_cache_key", "prompt_cache_retention", "client_metadata", "inference_geo", "speed"),
    "max_tool_calls",  # it limits built-in tools alone
    "stream_options",  # protocols other than chat's always stream their usage
}
"""Fields that can't change a reply."""

SAMPLING = (
    *("seed", "temperature", "top_p", "top_k", "min_p", "ignore_eos", "fill", "denoising"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("min_tokens", "stop_token_ids", "priority"),
)
"""Every generating route serves these. `Request` has the same names, and checks them."""


def _idle(*values: Any, names: str) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), values)


IDLE = {
    **dict.fromkeys(SAMPLING, ()),
    # OpenAI's chat and text completions
    **_idle(names="model messages prompt max_tokens max_completion_tokens stop logit_bias audio"),
    **_idle(names="top_logprobs response_format prediction web_search_options"),
    **_idle(False, names="stream store echo logprobs"),
    **_idle(1, names="n best_of"),
    **_idle([], names="tools functions"),
    **_idle("none", names="function_call reasoning_effort"),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
    # Responses
    **_idle(names="input instructions max_output_tokens text reasoning"),
    **_idle(names="previous_response_id conversation"),
    **_idle([], names="include context_management"),
    "background": (False,),
    "truncation": ("disabled",),
    # Messages
    **_idle(names="system thinking output_config output_format container"),
    **_idle([], names="stop_sequences mcp_servers"),
    # Ours
    "adapter": (),
    "token_sources": (False,),
    # vLLM's, llama.cpp's and mlx-lm's
    **_idle(names="structured_outputs guided_json guided_regex guided_choice guided_grammar"),
    **_idle(names="guided_whitespace_pattern grammar json_schema allowed_token_ids"),
    **_idle(names="adapters lora draft_model num_draft_tokens chat_template chat_template_kwargs"),
    **_idle([], names="documents"),
    **_idle(names="prompt_logprobs truncate_prompt_tokens n_predict cache_salt"),
    **_idle(names="repetition_context_size repeat_last_n add_special tokens"),
    **_idle([], names="bad_words"),
    **_idle(0, names="mirostat xtc_probability dry_multiplier"),
    **_idle(1, names="length_penalty repeat_penalty typical_p"),
    **_idle(False, names="use_beam_search include_stop_str_in_output continue_final_message"),
    **_idle(False, names="return_tokens_as_token_ids return_token_strs with_pieces"),
    **_idle(True, names="add_generation_prompt skip_special_tokens add_special_tokens"),
    # SGLang's, which vllm-router adds to every request
    **_idle(False, names="no_stop_trim return_hidden_states"),
    **_idle(True, names="separate_reasoning stream_reasoning include_reasoning"),
}
"""All the others, each with the values that ask for nothing."""

SYNONYMS = [
    ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"),
    ("response_format", "text", "output_config", "json_schema", "guided_json"),
    ("guided_grammar", "grammar"),
    ("stop", "stop_sequences"),
    ("messages", "input", "prompt"),
    ("reasoning_effort", "reasoning", "thinking"),
    ("repetition_penalty", "repeat_penalty"),
    ("tools", "functions"),
]
"""A refusal points to the first name in its group that the route serves."""

_STATELESS = "no response is stored, so send the whole history in input"
REMEDIES = {
    "previous_response_id": ("input", _STATELESS),
    "conversation": ("input", _STATELESS),
    "top_k": ("top_n", "use top_n"),
}
"""What to do in place of a refused field, on a route that serves the field named first."""
