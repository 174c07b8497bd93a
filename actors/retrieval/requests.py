"""Requests for vectors and for scores, as every route and call words them."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from stepfuse.config.settings import Count

Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class _Pooled(Struct, frozen=True, kw_only=True):
    model: str | None = None
    truncate: bool = False
    """Cut what is too long, and don't refuse it."""
    max_tokens: Count | None = None
    """Cut each input to this many tokens."""
    priority: Priority = 0


class EmbedRequest(_Pooled, frozen=True, kw_only=True):
    texts: list[Any]
    """Each is a text or its token ids."""
    prompt_name: str | None = None
    dimensions: Count | None = None


class RerankRequest(_Pooled, frozen=True, kw_only=True):
    query: str
    documents: list[str]
    top_n: Count | None = None
    instruction: str | None = None
    max_tokens_per_doc: Count | None = None
