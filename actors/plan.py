"""A request with every default filled in and its prompt tokenized."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from stepfuse.actors.chat.reply import Reasoning, ReplyFormat
from stepfuse.actors.chat.tools.declarations import Tools
from stepfuse.actors.grammar.sources import Grammar
from stepfuse.config.settings import DenoisingSettings, Whitespace
from stepfuse.runtime.sampling.types import Sampling

Stop = Annotated[str, Meta(min_length=1, max_length=1024)]


class FillRule(Struct, frozen=True, forbid_unknown_fields=True):
    after: Stop
    text: Annotated[str, Meta(min_length=1, max_length=65536)]


class Plan(Struct, frozen=True, kw_only=True):
    """Checkpoints store a plan, so its fields are part of their format."""

    prompt: Annotated[tuple[int, ...], Meta(min_length=1)]
    sampling: Sampling
    seed: int
    n: Annotated[int, Meta(ge=1, le=128)]
    max_tokens: Annotated[int, Meta(ge=0)]
    stops: tuple[Stop, ...]
    eos: frozenset[int]
    score_prompt: bool
    grammar: Grammar | None
    whitespace: Whitespace
    drop_leading_space: bool
    reasoning: Reasoning
    tools: Tools | None
    fill: tuple[FillRule, ...]
    prediction: tuple[int, ...]
    nonce: int
    """Makes its ids differ from those of a request with the same seed."""
    adapter: str = ""
    """The hash of its content."""
    pictures: tuple[str, ...] = ()
    """The hash of each image or tile."""
    denoising: DenoisingSettings | None = None
    suffix: tuple[int, ...] = ()
    max_reasoning_tokens: int | None = None
    reply: ReplyFormat | None = None
    """None in a checkpoint that was stored before formats were recorded."""
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
    priority: int = 0

    def room(self, context: int) -> int:
        return context - len(self.prompt) - len(self.suffix)

    def differs_only_in_prompt(self, other: "Plan") -> bool:
        """Also in what follows from the prompt's length, and in what is drawn for each prompt."""
        own = ("prompt", "max_tokens", "seed", "nonce")
        return replace(self, **{name: getattr(other, name) for name in own}) == other
