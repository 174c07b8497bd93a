"""Holds a request's bulky data: in memory at first, and then in a temporary file with no name."""

import os
import weakref
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from stepfuse.config.errors import UnavailableError

_MEMORY_BYTES = 2**24


class Extent(NamedTuple):
    start: int
    size: int


class Spool:
    """For one thread at a time. The file goes when the spool does."""

    def __init__(self) -> None:
        self._file: SpooledTemporaryFile[bytes] | None = None

    def write(self, data: bytes | memoryview) -> Extent:
        if self._file is None:
            self._file = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        try:
            start = self._file.seek(0, os.SEEK_END)
            if start + memoryview(data).nbytes > _MEMORY_BYTES:
                self._file.rollover()  # before the write, which would go through memory
            size = self._file.write(data)
            self._file.flush()
        except OSError as error:
            problem = f"a large request needs room in the temporary folder (TMPDIR): {error}"
            raise UnavailableError(problem) from None
        return Extent(start, size)

    def read(self, extent: Extent) -> bytes:
        assert self._file
        self._file.seek(extent.start)
        return self._file.read(extent.size)
