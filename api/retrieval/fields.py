"""What the routes for embeddings and rerank share of a body."""

from collections.abc import Collection
from typing import Annotated, Any

from msgspec import Meta, Struct

from stepfuse.api.http.bodies import fields_in, unsupported
from stepfuse.config.errors import loggable_refusal

# Other servers' fields that would change a reply, each with the values that ask for nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("input_type", "task", "output_dimension", "instruction", "prompt_name"), ()),
    **dict.fromkeys(("embedding_type", "output_dtype"), ("float",)),
    **dict.fromkeys(("late_chunking", "return_embeddings", "return_multivector"), (False,)),
    **dict.fromkeys(("normalize", "normalized", "use_activation", "raw_scores"), ()),
    "embed_dtype": ("float32",),
    "truncation_direction": ("right", "Right"),
    "truncation_side": ("right",),
}
_SEE = {"input_type": "prompt_name", "task": "prompt_name", "output_dimension": "dimensions"}


class Body(Struct, kw_only=True):
    model: str | None = None
    priority: int = 0
    truncate: bool | None = None
    truncation: bool | None = None
    """Jina's and Voyage's name for the same."""
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    """vLLM's. -1 stands for the model's limit."""

    def shared(self) -> dict[str, Any]:
        """The fields that both kinds of request have."""
        count = self.truncate_prompt_tokens
        asked = {self.truncate, self.truncation, None if count is None else True} - {None}
        if len(asked) > 1:
            raise loggable_refusal(
                "truncate: the fields that ask for it contradict each other", "truncate"
            )
        cut = {"truncate": True in asked, "max_tokens": None if count == -1 else count}
        return {"model": self.model, "priority": self.priority} | cut


def retrieval_fields(raw: bytes, served: Collection[str]) -> dict[str, Any]:
    fields = fields_in(raw, {*served, *_IDLE})
    for name, value in fields.items():
        if name in _IDLE and name not in served and value not in _IDLE[name]:
            hint = f"; see {_SEE[name]}" if _SEE.get(name) in served else ""
            raise unsupported(name, f"is not supported on this route{hint}")
    return fields
