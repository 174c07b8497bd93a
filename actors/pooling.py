"""The actor of a request for vectors or scores. Each input is a row with one step."""

import time
from typing import NamedTuple

import anyio
import numpy as np

from stepfuse.actors.batch import BatchActor, RowChannel
from stepfuse.actors.inputs.arrival import Arrival
from stepfuse.actors.models.served import LoadedModel
from stepfuse.actors.retrieval.inputs import PooledInput
from stepfuse.actors.retrieval.requests import EmbedRequest, RerankRequest
from stepfuse.actors.types import RerankResult
from stepfuse.config.errors import GenerationError, UnavailableError, loggable_refusal
from stepfuse.config.log import log
from stepfuse.runtime.cache.prefixes import common_length
from stepfuse.runtime.engine.messages import Open, Pooling, Step
from stepfuse.runtime.sampling.types import Sampling

_UNSAMPLED = Sampling(temperature=0)
# A shorter start that inputs share is not worth a place in the prefix cache.
_WORTH_CACHING = 16


class PoolingResult(NamedTuple):
    model: str
    vectors: np.ndarray
    """`[inputs, dimensions]`, in float32."""
    tokens: int

    def ranked(self, top_n: int | None) -> list[RerankResult]:
        """Equal scores keep their documents' order."""
        scores = self.vectors[:, 0]
        best = np.argsort(-scores, kind="stable")[:top_n].tolist()
        return [RerankResult(index, float(scores[index])) for index in best]


class PoolingActor:
    def __init__(
        self, request: EmbedRequest | RerankRequest, model: LoadedModel, arrival: Arrival
    ) -> None:
        self._request, self._model, self._arrival = request, model, arrival
        self._rows: list[RowChannel] = []
        self._ending: str | None = None

    async def run(self, batch: BatchActor, workers: anyio.CapacityLimiter) -> PoolingResult:
        inputs, openings = await anyio.to_thread.run_sync(
            self._prepare, abandon_on_cancel=True, limiter=workers
        )
        if self._ending:
            raise UnavailableError(self._ending)
        self._rows = batch.open(openings, self._arrival.caller.max_choices) if openings else []
        vectors, tokens, cached, ending = bytearray(), 0, 0, "Abandoned"
        try:
            for row, own in zip(self._rows, inputs, strict=True):
                row.send(Step(known=own.tokens))
            for row, own in zip(self._rows, inputs, strict=True):
                answer = await row.pooled()
                row.close()
                vectors += answer.vector
                tokens, cached = tokens + len(own.tokens), cached + answer.cached
            ending = "done"
        except (GenerationError, UnavailableError) as error:
            ending = type(error).__name__
            raise (UnavailableError(self._ending) if self._ending else error) from None
        finally:
            self._close()
            usage = {"prompt_tokens": tokens, "cached_tokens": cached}
            batch.metrics.request_ended(self._model.name, usage)
            seconds = round(time.monotonic() - self._arrival.time, 3)
            log.info("request ended", ending=ending, inputs=len(inputs), seconds=seconds, **usage)
        whole = np.frombuffer(vectors, np.float32).reshape(-1, self._model.info.dimensions or 1)
        return PoolingResult(self._model.name, self._shortened(whole), tokens)

    def end(self, reason: str) -> None:
        self._ending = self._ending or reason
        self._close()

    def _close(self) -> None:
        for row in self._rows:
            row.close()

    def _prepare(self) -> tuple[list[PooledInput], list[Open]]:
        request, model, arrival = self._request, self._model, self._arrival
        assert model.pooling
        if isinstance(request, RerankRequest):
            inputs = model.pooling.for_rerank(request)
        elif (request.dimensions or 0) > (most := model.info.dimensions or 0):
            raise loggable_refusal(f"dimensions: this model's vectors have {most}", "dimensions")
        else:
            inputs = model.pooling.for_embedding(request)
        is_whole, shared = model.pooling.spec.is_encoder, 0
        if inputs[1:] and not is_whole:
            shared = min(common_length(inputs[0].tokens, own.tokens) for own in inputs[1:])
        return inputs, [
            Open(
                sampling=_UNSAMPLED,
                seed=0,
                choice=at,
                prompt_length=len(own.tokens),
                request=arrival.number,
                model=model.name,
                caller=arrival.caller.name,
                priority=request.priority,
                max_tokens=1,
                scope=arrival.scope,
                may_persist=False,
                block_length=len(own.tokens) if is_whole else 1,
                pooling=Pooling(
                    own.start,
                    own.second_text or len(own.tokens),
                    shared * (shared >= _WORTH_CACHING),
                ),
            )
            for at, own in enumerate(inputs)
        ]

    def _shortened(self, vectors: np.ndarray) -> np.ndarray:
        """Vectors of unit length have it again."""
        size, pooling = getattr(self._request, "dimensions", None), self._model.pooling
        if size in (None, vectors.shape[1]):
            return vectors
        vectors = vectors[:, :size].copy()
        if pooling and pooling.spec.normalises:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors
