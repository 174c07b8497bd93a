"""The prefix cache's folder. It is only a cache: whatever is wrong with a file makes it a miss.

A prefix is one safetensors file. It has `tokens`, and as `GROUP.PART` the bytes of each array of
its KV. The metadata's `stepfuse` entry is a `_Header` in JSON, and `crc32` covers that and them.
A file whose last group holds a draft head's hidden states is of version 2, and any other of 1.
"""

import math
import os
import secrets
import time
import zlib
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, cast

import mlx.core as mx
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from stepfuse.config.log import log
from stepfuse.config.long_work import result_of
from stepfuse.config.paths import make_private_folder, require_folder
from stepfuse.runtime.cache.prefixes import Prefix, PrefixIndex, Tokens
from stepfuse.runtime.cache.store import Copyable, KVCopy, Saved

_SHORTEST = 32
_MOST_UNWRITTEN = 2**30
# Files that are being read, or that wait in memory for the rows that asked for them.
_MOST_READS = 2
_CLAIM_SECONDS = 1
_FAULTS = (OSError, ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError)


class _Group(msgspec.Struct, omit_defaults=True):
    reach: int
    coded: bool
    types: list[str]
    head: str = ""
    first: int = 0


class _Header(msgspec.Struct):
    version: Literal[1, 2]
    scope: str
    """It begins with the key of the model and its KV scheme."""
    floor: int
    groups: list[_Group]


_Content = tuple[_Header, dict[str, np.ndarray]]


class _File:
    def __init__(self, cache: "DiskCache", path: Path, floor: int, size: int) -> None:
        self.path, self.floor, self.size = path, floor, size
        self.written: Future[None] | None = None
        self._cache = cache
        self._read_at = math.inf
        cache.used += size

    def read(self) -> _Content:
        """Runs on the reader's thread, so it must not touch MLX."""
        self._read_at = math.inf
        try:
            if self.written:
                self.written.result()
            return _read(self.path)
        finally:
            self._read_at = time.monotonic()

    def is_abandoned(self) -> bool:
        return time.monotonic() - self._read_at > _CLAIM_SECONDS

    def is_lost(self) -> bool:
        """Whether it was deleted, or couldn't be written."""
        return (not self.written or self.written.done()) and not os.path.exists(self.path)

    def release(self) -> None:
        self._cache.used -= self.size
        self._cache.reads.pop(self, None)
        self._cache.delete(self.path)


class DiskCache:
    """`limit` covers the whole folder, with the files of other models and schemes."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.used = 0
        self._writer = ThreadPoolExecutor(1, "stepfuse-disk")
        self.reads: dict[_File, Future[_Content]] = {}
        self._reader = ThreadPoolExecutor(1, "stepfuse-disk-reader")
        self._folder, self._limit = folder, limit
        self._index = PrefixIndex[_File]()
        self._unwritten: list[_File] = []
        require_folder("memory.prefix_cache_dir", folder)
        found = sorted((_age(path), path) for path in folder.glob("prefix-*.kv*"))
        for _, path in reversed(found):
            self._adopt(path)
        self._make_room(0)

    def put(self, prefix: Prefix[Saved], wait: bool) -> None:
        scope, length = prefix.scope, len(prefix.tokens)
        while known := self._index.covering(scope, prefix.tokens, prefix.floor):
            if not known.saved[0].is_lost():
                self._touch(known)
                return
            self._index.remove(known)
        self._unwritten = [
            file for file in self._unwritten if file.written and not file.written.done()
        ]
        if sum(file.size for file in self._unwritten) > _MOST_UNWRITTEN:
            if not wait:
                return
            result_of(self._submit(lambda: None))
        if length < _SHORTEST:
            return
        copies = [cast(Copyable, saved).extract(length) for saved in prefix.saved]
        copies = [copy for copy in copies if copy.tensors]  # it may have no hidden state
        size = sum(part.nbytes + 200 for each in copies for part in each.tensors) + 4 * length + 500
        if size > self._limit:
            return
        tensors = {"tokens": np.array(prefix.tokens, np.int32)}
        for group, copy in enumerate(copies):
            for at, part in enumerate(copy.tensors):
                tensors[f"{group}.{at}"] = np.array(mx.contiguous(part).view(mx.uint8))
        groups = [
            _Group(e.reach, e.coded, [_name(part.dtype) for part in e.tensors], e.head, e.first)
            for e in copies
        ]
        version: Literal[1, 2] = 2 if groups[-1].head else 1
        header = msgspec.json.encode(_Header(version, scope, prefix.floor, groups)).decode()
        self._make_room(size)
        file = _File(self, self._folder / f"prefix-{secrets.token_hex(12)}.kv", prefix.floor, size)
        self._index.add(Prefix(scope, prefix.tokens, [file]))
        file.written = self._submit(partial(_write, file.path, header, tensors))
        self._unwritten.append(file)

    def has(self, scope: str, tokens: Tokens, least: int) -> bool:
        return self._index.find(scope, tokens)[1] >= least

    def is_read(self, scope: str, tokens: Tokens) -> bool:
        if not (prefix := self._index.find(scope, tokens)[0]):
            return True
        (file,) = prefix.saved
        if file not in self.reads:
            if len(self.reads) == _MOST_READS:
                # A read that ended is first left for a while to the row that asked for it.
                if not (oldest := next(iter(self.reads))).is_abandoned():
                    return False
                del self.reads[oldest]
            self.reads[file] = self._reader.submit(file.read)
        return self.reads[file].done()

    def get(self, scope: str, tokens: Tokens) -> tuple[list[KVCopy], int] | None:
        prefix, length = self._index.find(scope, tokens)
        if not (prefix and (read := self.reads.get(prefix.saved[0])) and read.done()):
            return None
        (file,) = prefix.saved
        try:
            copies = _on_device(*self.reads.pop(file).result())
        except _FAULTS as error:
            log.warning("dropping a cached prefix", file=str(file.path), reason=str(error))
            self._index.remove(prefix)
            return None
        self._touch(prefix)
        return copies, length

    def forget_reads(self) -> None:
        self.reads.clear()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def delete(self, path: Path) -> None:
        self._submit(partial(path.unlink, missing_ok=True))

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        try:
            return self._writer.submit(work)
        except RuntimeError:  # Python is exiting, and has ended every executor's threads
            done: Future[None] = Future()
            with suppress(OSError):
                work()
            done.set_result(None)
            return done

    def _adopt(self, path: Path) -> None:
        if path.suffix != ".kv":
            if _age(path) > 3600:  # a write that was cut short, and not another process's
                self.delete(path)
            return
        try:
            with safetensors.safe_open(path, "numpy") as stored:
                header = msgspec.json.decode(stored.metadata()["stepfuse"], type=_Header)
                tokens = array("i", stored.get_tensor("tokens").tobytes())
            file = _File(self, path, header.floor, path.stat().st_size)
        except _FAULTS as error:
            log.warning("dropping a cached prefix", file=str(path), reason=str(error))
            self.delete(path)
        else:
            self._index.add(Prefix(header.scope, tokens, [file]))

    def _touch(self, prefix: Prefix[_File]) -> None:
        self._index.touch(prefix)
        self._submit(partial(os.utime, prefix.saved[0].path))

    def _make_room(self, size: int) -> None:
        while self.used + size > self._limit and (oldest := self._index.oldest()):
            self._index.remove(oldest)


@dataclass
class ModelDiskCache:
    """One model's part of the folder. `key` stands for all that shapes its KV."""

    disk: DiskCache
    key: str

    def put(self, prefix: Prefix[Saved], wait: bool) -> None:
        self.disk.put(replace(prefix, scope=self.key + prefix.scope), wait)

    def has(self, scope: str, tokens: Tokens, least: int) -> bool:
        return self.disk.has(self.key + scope, tokens, least)

    def is_read(self, scope: str, tokens: Tokens) -> bool:
        return self.disk.is_read(self.key + scope, tokens)

    def get(self, scope: str, tokens: Tokens) -> tuple[list[KVCopy], int] | None:
        return self.disk.get(self.key + scope, tokens)

    def forget_reads(self) -> None:
        self.disk.forget_reads()


def _age(path: Path) -> float:
    with suppress(OSError):
        return time.time() - path.stat().st_mtime
    return 0.0


def _name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def _checksum(header: str, tensors: dict[str, np.ndarray]) -> str:
    crc = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(tensor.data, zlib.crc32(f"{name}{tensor.shape}".encode(), crc))
    return str(crc)


def _write(path: Path, header: str, tensors: dict[str, np.ndarray]) -> None:
    unfinished = path.with_suffix(".kv-partial")
    content = safetensors.numpy.save(
        tensors, {"stepfuse": header, "crc32": _checksum(header, tensors)}
    )
    try:
        make_private_folder(path.parent)  # it may have been deleted since the start
        with open(unfinished, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(content)
        unfinished.replace(path)
    except OSError as error:
        log.warning("can't write a cached prefix", file=str(path), reason=error.strerror)
        unfinished.unlink(missing_ok=True)


def _read(path: Path) -> _Content:
    with safetensors.safe_open(path, "numpy") as stored:
        metadata, names = stored.metadata(), stored.keys()
        tensors = {name: stored.get_tensor(name) for name in names}
    if metadata["crc32"] != _checksum(metadata["stepfuse"], tensors):
        raise ValueError("its checksum is wrong")
    return msgspec.json.decode(metadata["stepfuse"], type=_Header), tensors


def _on_device(header: _Header, tensors: dict[str, np.ndarray]) -> list[KVCopy]:
    copies = []
    for at, group in enumerate(header.groups):
        types = enumerate(group.types)
        parts = [mx.array(tensors.pop(f"{at}.{n}")).view(getattr(mx, name)) for n, name in types]
        copies.append(KVCopy(parts, group.reach, group.coded, group.head, group.first))
    return copies
