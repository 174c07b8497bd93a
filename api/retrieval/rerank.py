"""`POST /v1/rerank` and `/v2/rerank`, as Cohere's and Jina's clients send them."""

from typing import Any

from stepfuse.actors.checks import checked
from stepfuse.actors.retrieval.requests import RerankRequest
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Caller
from stepfuse.api.http.bodies import on_body, unsupported
from stepfuse.api.http.renaming import renamed
from stepfuse.api.retrieval.fields import Body, retrieval_fields
from stepfuse.config.errors import loggable_refusal

_MOST_RANK_FIELDS = 32


class _Body(Body, kw_only=True):
    query: str
    documents: list[str | dict[str, Any]]
    top_n: int | None = None
    instruction: str | None = None
    return_documents: bool | None = None
    rank_fields: tuple[str, ...] = ("text",)
    max_tokens_per_doc: int | None = None
    max_chunks_per_doc: int | None = None


async def rerank(
    version: int, raw: bytes, runtime: Runtime, caller: Caller, request_id: str
) -> Any:
    with renamed({"max_tokens": "truncate_prompt_tokens"}):
        body, request = await on_body(_decoded, raw)
        result = await runtime.pool(request, caller)
    echoes = version == 1 if body.return_documents is None else body.return_documents

    def worded(index: int, score: float) -> dict[str, Any]:
        given, entry = body.documents[index], {"index": index, "relevance_score": score}
        if not echoes:
            return entry
        own = given if isinstance(given, dict) else {}
        return entry | {"document": {"text": request.documents[index]} | own}

    return {
        "id": f"rerank-{request_id}",
        "model": body.model or result.model,
        "results": (
            worded(each.index, each.relevance_score) for each in result.ranked(request.top_n)
        ),
        "usage": {"prompt_tokens": result.tokens, "total_tokens": result.tokens},
        "meta": {
            "api_version": {"version": str(version)},
            "tokens": {"input_tokens": result.tokens},
        },
    }


def _decoded(raw: bytes) -> tuple[_Body, RerankRequest]:
    body = checked(retrieval_fields(raw, _Body.__struct_fields__), _Body)
    if body.max_chunks_per_doc not in (None, 1):
        raise unsupported("max_chunks_per_doc", "can only be 1, which cuts a long document")
    if not 0 < len(fields := list(dict.fromkeys(body.rank_fields))) <= _MOST_RANK_FIELDS:
        raise loggable_refusal(f"rank_fields: takes 1 to {_MOST_RANK_FIELDS} names", "rank_fields")
    texts = [_text(each, fields, f"documents[{at}]") for at, each in enumerate(body.documents)]
    own = {name: getattr(body, name) for name in ("query", "instruction", "max_tokens_per_doc")}
    own |= {"documents": texts, "top_n": body.top_n or None}  # vLLM's clients send 0 for all
    own |= {"truncate": True} if body.max_chunks_per_doc else {}
    return body, checked(body.shared() | own, RerankRequest)


def _text(document: str | dict[str, Any], fields: list[str], where: str) -> str:
    """Several fields become a line each, after their names."""
    if isinstance(document, str):
        return document
    if "image" in document and fields == ["text"]:
        raise unsupported(f"{where}.image")
    values = {name: checked(document.get(name), str, f"{where}.{name[:100]}") for name in fields}
    return "\n".join(f"{name}: {text}" if fields[1:] else text for name, text in values.items())
