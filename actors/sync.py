"""`SyncRuntime`: the calls of `Runtime` without `await`, for scripts and notebooks."""

import os
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    contextmanager,
)
from typing import Any, Self, TypeVar

import numpy as np

from stepfuse.actors.arguments import Source
from stepfuse.actors.portal import PortalThread
from stepfuse.actors.stream import Stream
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Delta, Done, Request, RerankResult, Result

T = TypeVar("T")


class SyncStream:
    """Yields each `Delta` and then one `Done`. A failed request raises instead of the `Done`."""

    def __init__(
        self, stream: Stream, thread: PortalThread[Runtime], end: Callable[[], None]
    ) -> None:
        self._stream, self._thread, self._end = stream, thread, end

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta | Done:
        if (event := self._read(lambda: anext(self._stream, None))) is None:
            raise StopIteration
        return event

    def result(self) -> Result:
        """Read the events that are left, and give the whole reply."""
        return self._read(self._stream.result)

    def checkpoint(self) -> dict[str, Any]:
        """JSON data from which `resume` gives the deltas that haven't been read yet."""
        return self._stream.checkpoint()  # only reading changes it, so it needs no loop

    def _read(self, function: Callable[[], Awaitable[T]]) -> T:
        try:
            return self._thread.call(function)
        except KeyboardInterrupt:
            self._end()  # an event may have been lost, so reading must not go on
            raise


class SyncRuntime:
    """Served models whose calls block. Calls from several threads share forwards."""

    def __init__(self, source: Source) -> None:
        self._thread = PortalThread(Runtime.open(source))
        self._runtime = self._thread.value
        weakref.finalize(self, self._thread.close_soon)

    @classmethod
    def open(cls, source: Source) -> Self:
        """Load what `Runtime.open` would. Use the result in a `with`, or `close` it."""
        return cls(source)

    def close(self) -> None:
        """End every running request with an error, and free the model. It may be called again."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def capabilities(self) -> dict[str, Any]:
        return self._runtime.capabilities

    @property
    def adapters(self) -> list[str]:
        return self._runtime.adapters

    def mount_adapter(
        self, name: str, folder: str | os.PathLike[str], *, model: str | None = None
    ) -> None:
        """Replaces any of that name. Running requests keep the one that they began with."""
        self._thread.call(lambda: self._runtime.mount_adapter(name, folder, model=model))

    def unmount_adapter(self, name: str) -> None:
        self._thread.call(lambda: self._runtime.unmount_adapter(name))

    def embed(
        self,
        texts: str | Sequence[str | Sequence[int]],
        model: str | None = None,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> np.ndarray:
        """A row of float32 for each text, or one vector for a lone string."""
        return self._thread.call(
            lambda: self._runtime.embed(
                texts, model, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
            )
        )

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        model: str | None = None,
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate: bool = False,
    ) -> list[RerankResult]:
        """Each document's index and score, the best first."""
        return self._thread.call(
            lambda: self._runtime.rerank(
                query, documents, model, top_n=top_n, instruction=instruction, truncate=truncate
            )
        )

    def generate(self, request: Request) -> Result:
        with self.stream(request) as events:
            return events.result()

    def stream(self, request: Request) -> AbstractContextManager[SyncStream]:
        """Entering checks and admits the request. Leaving ends it, and frees its rows."""
        return self._streaming(self._runtime.stream(request))

    def resume(
        self, checkpoint: Mapping[str, Any] | str | bytes, images: Sequence[Any] = ()
    ) -> AbstractContextManager[SyncStream]:
        """Go on from a stream's `checkpoint()` or its JSON text, given the same images."""
        return self._streaming(self._runtime.resume(checkpoint, images))

    @contextmanager
    def _streaming(self, opening: AbstractAsyncContextManager[Stream]) -> Iterator[SyncStream]:
        with ExitStack() as stack:
            stream = stack.enter_context(self._thread.enter(opening))
            yield SyncStream(stream, self._thread, stack.close)
