"""The messages between request actors and the engine. They hold nothing of MLX's."""

import math
import sys
from collections.abc import Sequence
from typing import Protocol, Self

from msgspec import Struct

from stepfuse.config.errors import ModelError
from stepfuse.config.presets import Composition
from stepfuse.runtime.models.files import Context
from stepfuse.runtime.models.images import ImageInput
from stepfuse.runtime.sampling.types import Logprob, Logprobs, Sampling

MAX_PROPOSED = 64


class Message(Struct, frozen=True, kw_only=True, tag=True):
    pass


class Pooling(Struct, frozen=True, gc=False):
    """Has a row's one step give a vector, from the states of its tokens from `start` on."""

    start: int = 0
    second_text: int = sys.maxsize
    """Where the second text of a pair begins."""
    shared: int = 0
    """This many tokens begin all of its request's rows, so their KV is worth caching."""


class Open(Message, frozen=True, kw_only=True):
    sampling: Sampling
    seed: int
    choice: int
    prompt_length: int
    request: int
    """The same for all choices of a request, and larger for a later request."""
    model: str = ""
    caller: str = ""
    """Callers get places in turn."""
    priority: int = 0
    """Among one caller's rows, the lower goes first."""
    max_tokens: int = sys.maxsize
    """The engine doesn't run ahead past this many output tokens. Only the actor ends a row."""
    scope: str = ""
    """Rows share KV only within a scope. It names all that shapes KV beside the tokens."""
    adapter: str = ""
    """The hash of a mounted one."""
    images: tuple[tuple[int, ImageInput], ...] = ()
    """Each with the position of its first token."""
    prefix_ends: tuple[int, ...] = ()
    """Lengths of the prompt that later requests are likely to share."""
    may_persist: bool = True
    """Its KV may go to the disk cache."""
    block_length: int = 1
    """Its known tokens come in whole blocks, and each sees to the end of its own."""
    pooling: Pooling | None = None


class MaskedSpan(Struct, frozen=True, kw_only=True):
    """Tokens after the known ones that all see each other. Their KV is not kept."""

    tokens: tuple[int, ...]
    masked: tuple[int, ...]
    """The indices of those to sample."""
    least: int
    """This many samples are revealed, and then any with a probability over `threshold`."""
    threshold: float
    in_order: bool
    """Reveal from the left with no gap, and not the surest first."""


class NextMasks(Protocol):
    """Gives the masks of a burst inside a grammar. Once it is sent, only the engine uses it."""

    def advance(self, token: int, room: int, until: frozenset[int]) -> list[int] | None:
        """Takes a sampled token, and returns None if the burst must end with it.

        Otherwise it returns those that it jumps next: at most `room`, and none of `until`.
        """

    def masks_of(self, sources: Sequence[Self]) -> "list[bytes | Failure]":
        """Computes the next mask of each of a model's rows, in one call. It never raises."""


class Step(Message, frozen=True, kw_only=True):
    known: Sequence[int]
    """Tokens that aren't in the KV yet. They are never verified."""
    proposed: tuple[int, ...] = ()
    """Tokens that are kept as far as they equal the model's own samples."""
    masks: tuple[bytes | None, ...] = ()
    """One bit a token, for each sampled position: one more than there are proposals."""
    score: int = 0
    """Give the logprobs of this many known tokens, counted from the last. The first has none."""
    ahead: bool = False
    """The next Step will probably be just the sampled token."""
    masked_span: MaskedSpan | None = None
    """Sample its masked positions, and not the next token. `masks` are for the first of them."""
    steps: int = 1
    """Above 1, a burst: the engine goes on from its own samples, with the same mask each time."""
    next_masks: NextMasks | None = None
    """Or else with masks from this, after the first."""
    until: frozenset[int] = frozenset()
    """A burst ends early with any of these tokens. Drafts are cut before the first of them."""
    draft: int = 0
    """Each forward verifies up to this many drafts, which all have the step's one mask."""
    limit: int = sys.maxsize
    """The most tokens that its outcomes may give in all."""


class Grant(Message, frozen=True):
    """Changes how many outcomes the row's burst may give in all. One that has ended stays so.

    A grant of 0 revokes the rest: the burst ends with the token that the engine is working on.
    """

    steps: int
    draft: int = 0
    """It replaces the step's."""


class Draft(Message, frozen=True, kw_only=True):
    """Asks the drafter to continue the row. It changes nothing in the row itself."""

    known: tuple[int, ...]
    """The tokens that follow those of the row's last Outcome's KV."""
    count: int
    mask: bytes | None = None
    """For the first token."""


class Drafted(Message, frozen=True):
    tokens: tuple[int, ...]
    """Fewer than were asked for if the drafter has no memory to spare, or failed."""


class Close(Message, frozen=True):
    pass


class Outcome(Message, frozen=True, kw_only=True):
    tokens: tuple[int, ...]
    """The accepted proposals and one more token, which is not in the KV yet."""
    logprobs: tuple[Logprob, ...]
    known_logprobs: Logprobs
    rejected_at: int
    """The number of proposals that were accepted."""
    drafted: int = 0
    """The number that the engine made itself."""
    draft_catchup_token: int | None
    """After full acceptance, the last proposal: a drafter has not seen it yet."""
    target_length: int
    cached: int
    """Tokens of the row's first Step that a prefix hit supplied."""
    revealed: tuple[int, ...] = ()
    """After a block, where in it each of `tokens` belongs."""
    continues: bool = False
    """The burst goes on: the engine takes the last token as known, and another outcome follows."""
    forced: Sequence[int] = ()
    """In a burst that goes on, the tokens that the grammar forces next. They are known too."""


class Pooled(Message, frozen=True):
    vector: bytes
    """In float32. A score is a vector of one."""
    cached: int


class Failure(Message, frozen=True):
    reason: str
    may_pass: bool = False
    """The same request may succeed later."""


Question = Open | Step | Grant | Draft | Close
Answer = Outcome | Drafted | Pooled | Failure


class Costs(Struct, frozen=True):
    """The seconds that a forward takes now: a fixed time, and a time for each token."""

    rows: int = 1
    """In the last forward."""
    fixed: float = 1.0
    per_token: float = 0.1
    draft_fixed: float = 0.1
    draft_per_token: float = 0.01
    stall: float = 0.0
    """How long the device idles before a forward that has to wait for a row's actor."""
    drafts_at_once: bool = False
    """The drafter takes one forward for all of a round's drafts, and not one for each."""


class EngineStats(Struct, frozen=True, kw_only=True):
    """What the engine holds now, and its totals so far."""

    rows: int = 0
    queued_rows: int = 0
    kv_bytes: int = 0
    cached_prefixes: int = 0
    forwards: int = 0
    draft_forwards: int = 0
    compiled_forwards: int = 0
    encoded_pictures: int = 0
    forward_rows: int = 0
    forward_tokens: int = 0
    preemptions: int = 0


class Share(Struct, frozen=True, gc=False, array_like=True):
    """A row's part in a forward of the model."""

    row: int
    known: int
    uncommitted: int
    """Proposals, or a block's tokens."""
    prefilling: bool


class Prefill(Struct, frozen=True, gc=False):
    """How far a row has come with the tokens that it must compute before it samples."""

    began: float
    """When the engine first worked on the row, by `time.monotonic`."""
    done: int
    total: int


class Report(Struct, frozen=True, kw_only=True):
    """What one round of a model's engine did."""

    model: str
    answers: dict[int, Answer] = {}
    awaited: list[int] = []
    """The rows that take single steps and were just answered. They should soon send their next."""
    stalled: bool = False
    """No row ran, because all that could wait for the disk cache or for other models' memory."""
    crowded_out: bool = False
    """A row found no room for its KV, and other models hold some of the budget."""
    weights_in_way: int = 0
    """If unloading other models could help that row, the fewest bytes of weights that must go."""
    stats: EngineStats
    costs: Costs = Costs()
    forwards: list[list[Share]] = []
    prefills: dict[int, Prefill] = {}


class RanksInfo(Struct, frozen=True):
    mode: str
    ranks: int
    backend: str
    layers: list[int]
    """How many each rank runs."""


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What is fixed once a model has loaded."""

    fingerprint: str
    """A fingerprint of its weights."""
    kv_scheme: str
    """Two schemes give the same output if they have the same name."""
    device: str
    dtype: str
    packed: bool
    most_proposed: int
    """In one step."""
    context: Context
    adaptable: dict[str, tuple[int, int]]
    """The inputs and outputs of each layer that an adapter may change."""
    why_no_images: str | None
    vocab_size: int
    max_context: int
    context_is_budget: bool
    """The KV budget, and not the model or a setting, is what limits the context."""
    kv_budget: int
    composition: Composition
    weight_bytes: int
    generates: bool
    why_no_replay: str | None = "it is a text encoder"
    """None if its steps are replayed as graphs."""
    dimensions: int | None = None
    """The size of its vectors, if it has a pooler."""
    distributed: RanksInfo | None = None


class MemoryNeed(Struct, frozen=True):
    """What loading a model takes, in bytes."""

    weights: int = 0
    peak: int = 0
    beside: float = math.inf
    """The most that other models' weights may take, even with no KV."""


class NoRoomForModel(ModelError):
    """It would fit if other models made way, with at least `missing` bytes of weights or KV."""

    def __init__(self, message: str, need: MemoryNeed, missing: int) -> None:
        super().__init__(message)
        self.need, self.missing = need, missing
