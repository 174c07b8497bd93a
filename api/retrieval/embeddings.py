"""`POST /v1/embeddings`, as OpenAI defines it."""

from base64 import b64encode
from typing import Any, Literal

import numpy as np

from stepfuse.actors.checks import checked
from stepfuse.actors.retrieval.requests import EmbedRequest
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Caller
from stepfuse.api.http.bodies import on_body
from stepfuse.api.http.renaming import renamed
from stepfuse.api.retrieval.fields import Body, retrieval_fields
from stepfuse.config.errors import loggable_refusal

MAX_INPUTS = 2048
_NAMES = {"texts": "input", "max_tokens": "truncate_prompt_tokens"}


class _Body(Body, kw_only=True):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


async def embeddings(raw: bytes, runtime: Runtime, caller: Caller, _request_id: str) -> Any:
    with renamed(_NAMES):
        body, request = await on_body(_decoded, raw)
        result = await runtime.pool(request, caller)

    def worded(vector: np.ndarray) -> Any:
        if body.encoding_format == "float":
            return vector.tolist()
        return b64encode(vector.astype("<f4").tobytes()).decode()

    return {
        "object": "list",
        "model": body.model or result.model,
        "data": (
            {"object": "embedding", "index": index, "embedding": worded(vector)}
            for index, vector in enumerate(result.vectors)
        ),
        "usage": {"prompt_tokens": result.tokens, "total_tokens": result.tokens},
    }


def _decoded(raw: bytes) -> tuple[_Body, EmbedRequest]:
    body = checked(retrieval_fields(raw, _Body.__struct_fields__), _Body)
    if not body.input:
        raise loggable_refusal("input: is empty", "input")
    texts = (
        [body.input]
        if isinstance(body.input, str) or isinstance(body.input[0], int)
        else body.input
    )
    if len(texts) > MAX_INPUTS:
        raise loggable_refusal(
            f"input: a request has at most {MAX_INPUTS}, not {len(texts)}", "input"
        )
    own = {"texts": texts, "dimensions": body.dimensions, "prompt_name": body.prompt_name}
    return body, checked(body.shared() | own, EmbedRequest)
