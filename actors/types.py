"""What callers give to the runtime, and what they get back."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from stepfuse.config.errors import GenerationError

FinishReason = Literal["stop", "length", "tool_calls"]
Propose = Callable[[Sequence[int], int], Sequence[int] | Awaitable[Sequence[int]]]


class Request(Struct, frozen=True, kw_only=True):
    """One generation, from a `prompt` or from chat `messages`. None means the default."""

    prompt: str | Sequence[int] | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    model: str | None = None
    """The name or an alias of a configured one."""
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool | None = None
    """The last message is the assistant's, and the reply goes on from its text."""
    documents: Sequence[Mapping[str, Any]] | None = None
    """Texts for the reply to draw on, each usually with a `title` and a `text`."""
    max_reasoning_tokens: int | None = None
    """Reasoning is closed after this many. 0 also asks the chat template for none."""
    suffix: str | None = None
    """The text after the reply, for a model that denoises."""
    denoising: Mapping[str, Any] | None = None
    """Any of the settings of that name."""
    adapter: str | None = None
    """The name of a mounted one."""
    max_tokens: int | None = None
    min_tokens: int | None = None
    """No EOS, stop token or stop string ends the reply before it has this many."""
    priority: int | None = None
    """Among one caller's requests, a lower number is served first. The default is 0."""
    n: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    """Give each token's logprob, and this many of the likeliest tokens in its place."""
    prompt_logprobs: bool | None = None
    """Do the same for the prompt's tokens after the first."""
    grammar: Any = None
    """A JSON Schema as a dict, a Python type, or an outlines term."""
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    fill: Sequence[Mapping[str, str]] | None = None
    """Rules: once the reply ends with one's `after`, its `text` is appended."""
    prediction: str | None = None
    """What the reply will probably be, such as a file before an edit."""
    propose: Propose | None = None
    """Guesses at most some number of next tokens from the prompt's and the reply's so far."""


class Caller(NamedTuple):
    """Who a request is from. Callers take turns in the batch."""

    name: str = ""
    key: str = ""
    scope: str = ""
    """Cached prefixes are shared only within it."""
    max_choices: int | None = None
    """The most choices that it may have running or waiting."""


class ToolCall(Struct, frozen=True):
    """A call, or in a `Delta`, more of one. Only its first piece has the `id` and the `name`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


class TokenLogprob(Struct, frozen=True):
    token: int
    text: str
    bytes: bytes
    """What the token adds to the reply: perhaps part of a character, or nothing."""
    logprob: float
    top: "tuple[TokenLogprob, ...]" = ()


class Usage(Struct, frozen=True, kw_only=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    steps: int = 0
    forced_tokens: int = 0
    proposed_tokens: int = 0
    accepted_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class Delta(Struct, frozen=True, kw_only=True):
    """More of one choice. Its last delta has a `finish_reason`."""

    choice: int
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    finish_reason: FinishReason | None = None
    stop: str | None = None
    """The stop string that ended it."""
    sources: tuple[str, ...] = ()
    """How each token came: sampled, forced, resumed, or the name of what proposed it."""


class Done(Struct, frozen=True, kw_only=True):
    """The last event of a stream that did not fail."""

    usage: Usage


class Choice(Struct, frozen=True, kw_only=True, dict=True):
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    prompt_logprobs: tuple[TokenLogprob, ...]
    finish_reason: FinishReason
    stop: str | None = None

    @property
    def parsed(self) -> Any:
        """`text` as a value of the request's `grammar`."""
        parse = vars(self).get("parse")
        if parse is None:
            raise AttributeError("only the reply to a request with a grammar has a parsed value")
        if self.finish_reason != "stop":
            raise GenerationError(
                f"there is no whole value: the reply ended on {self.finish_reason}"
            )
        try:
            return parse(self.text)
        except (ValueError, KeyError) as error:  # a stop string cut it, or a validator refused it
            raise GenerationError(f"the reply is no value of its grammar: {error}") from error


class Result(Choice, frozen=True, kw_only=True):
    """A whole reply. The fields that it shares with `Choice` are those of its first choice."""

    choices: tuple[Choice, ...]
    usage: Usage


class RerankResult(Struct, frozen=True):
    index: int
    """The document's place among those that were given."""
    relevance_score: float
