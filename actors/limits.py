"""The fixed limits on a request's size. They bound its time on the event loop, and its memory."""

MAX_MESSAGES = 2**14
MAX_CHOICE_TOKENS = 2**23
"""Prompts' tokens, counted once for each choice, which has its own copies in arrays."""
MAX_PROMPT_LOGPROBS = 2**22
"""With their alternatives, over all choices. They are held until a prompt's last is known."""
MAX_PREDICTION = 2**19
"""In characters."""
MAX_FILL = 2**18
"""Characters in the texts of all fill rules."""
MAX_BIASES = 2**20
"""Entries of `logit_bias`, counted once for each choice."""


def max_prompt_tokens(context: int) -> int:
    """In all of a request's prompts. They are Python objects, of about 40 bytes each."""
    return max(2**21, context)


def max_characters(context: int) -> int:
    """For one prompt's text. A token of prose or code has about four."""
    return max(2**22, 8 * context)
