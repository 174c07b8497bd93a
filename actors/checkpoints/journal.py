"""Keeps resumable replies in SQLite, in a file or in memory, off the event loop."""

import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import anyio
import msgspec

from stepfuse.actors.checkpoints.checkpoint import (
    Checkpoint,
    Progress,
    decoded,
    encoded,
    progress_of,
)
from stepfuse.actors.loop_guard import LoopGuard
from stepfuse.actors.output import Output
from stepfuse.config.errors import UnavailableError
from stepfuse.config.log import log
from stepfuse.config.paths import make_private_folder
from stepfuse.config.settings import CheckpointSettings, byte_count

T = TypeVar("T")
_VERSION = 1
_PIECES_AT_ONCE = 32
_FILE_NAME = "checkpoints.sqlite"
_INSERT_REPLY = "INSERT INTO replies (key, touched, bytes, data) VALUES (?, ?, ?, ?)"
_INSERT_PIECE = "INSERT INTO pieces VALUES (?, ?, ?)"
# Each `data` is a CRC-32 and then JSON: an `Entry` with no output, or a choice and its `Progress`.
_TABLES = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS replies (
    id INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB UNIQUE NOT NULL,
    touched REAL NOT NULL, bytes INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS by_age ON replies (touched, bytes);
CREATE TABLE IF NOT EXISTS pieces (
    reply INTEGER NOT NULL REFERENCES replies ON DELETE CASCADE, number INTEGER NOT NULL,
    data BLOB NOT NULL, PRIMARY KEY (reply, number)) WITHOUT ROWID;
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class Entry(msgspec.Struct):
    request: str
    """A hash of the body that it answers."""
    reply_id: str
    created: int
    checkpoint: Checkpoint


@dataclass(eq=False)
class JournalChunk:
    """An entry that is being written to."""

    id: int
    pieces: int


@dataclass(eq=False)
class _Append:
    chunk: JournalChunk
    outputs: list[Output]
    pieces: int = 0
    done: bool = False
    error: Exception | None = None


class _Rescued(NamedTuple):
    """A running reply's records, on their way from a deleted file to a new one."""

    chunk: JournalChunk
    reply: tuple[bytes, float, int, bytes]
    pieces: list[tuple[int, bytes]]


class Journal:
    """Whatever goes wrong with the store is an `UnavailableError` for the request that met it."""

    def __init__(self, settings: CheckpointSettings) -> None:
        self._folder = None if settings.dir is None else Path(settings.dir).expanduser()
        self._limit, self._expiry = byte_count(settings.size), settings.expiry_seconds
        self._connection: sqlite3.Connection | None = None
        self._turn, self._thread = anyio.Lock(fast_acquire=True), anyio.CapacityLimiter(1)
        self._waiting: list[_Append] = []
        self._open: set[JournalChunk] = set()
        self._opened_file: os.stat_result | None = None
        self._rescued: list[_Rescued] = []
        self._loop_guard = LoopGuard()
        self._room = 0
        """Bytes that can be written before the size and the ages are checked again."""

    async def check(self) -> None:
        await self._run(self._prune)

    async def find(self, key: bytes) -> tuple[Entry, JournalChunk] | None:
        return await self._run(lambda db: self._find(db, key))

    async def begin(self, key: bytes, entry: Entry) -> JournalChunk:
        def insert(db: sqlite3.Connection) -> JournalChunk:
            data = _sealed(entry)
            self._spend(db, len(data))
            inserted = db.execute(_INSERT_REPLY, (key, time.time(), len(data), data))
            return JournalChunk(inserted.lastrowid or 0, 0)

        return await self._run(insert)

    @contextmanager
    def keeping(self, chunk: JournalChunk) -> Iterator[None]:
        """Meanwhile, it is neither evicted nor expired."""
        self._open.add(chunk)
        try:
            yield
        finally:
            self._open.discard(chunk)

    async def append(self, chunk: JournalChunk, outputs: list[Output]) -> None:
        """All that wait share one transaction."""
        mine = _Append(chunk, outputs)
        self._waiting.append(mine)
        with anyio.CancelScope(shield=True):  # or a retry could read before this is written
            await anyio.lowlevel.checkpoint()  # the other replies of this forward join in
            async with self._turn:
                if not mine.done:
                    batch, self._waiting = self._waiting, []
                    await anyio.to_thread.run_sync(self._write, batch, limiter=self._thread)
        if mine.error:
            raise mine.error

    async def close(self) -> None:
        async with self._turn:
            if self._connection:
                await anyio.to_thread.run_sync(self._connection.close, limiter=self._thread)
            self._connection = None

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        self._loop_guard.check()
        async with self._turn:
            return await anyio.to_thread.run_sync(self._transact, work, limiter=self._thread)

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            if self._connection and self._file_is_gone():
                self._leave_deleted_file(self._connection)
            self._connection = self._connection or self._connect()
            if self._rescued:
                self._restore_rescued(self._connection)
            with self._connection:
                return work(self._connection)
        except (sqlite3.Error, OSError, ValueError) as error:
            raise UnavailableError(f"the store of resumable replies failed: {error}") from None

    def _file_is_gone(self) -> bool:
        """SQLite would go on writing to a deleted file, which no restart could read."""
        if not (self._folder and self._opened_file):
            return False
        try:
            return not os.path.samestat(self._opened_file, (self._folder / _FILE_NAME).stat())
        except (FileNotFoundError, NotADirectoryError):
            return True

    def _leave_deleted_file(self, db: sqlite3.Connection) -> None:
        """Only running replies are taken along. Whoever deleted the rest wanted them gone."""
        log.warning("checkpoints.dir was deleted; making it again", folder=str(self._folder))
        self._connection, self._room = None, 0
        # Until it is restored, no reply may write under an id that the new file gives to another.
        ids = {chunk: chunk.id for chunk in self._open.copy()}
        for chunk in ids:
            chunk.id = 0
        with closing(db):
            for chunk, old_id in ids.items():
                sql = "SELECT key, touched, bytes, data FROM replies WHERE id = ?"
                if reply := db.execute(sql, (old_id,)).fetchone():
                    sql = "SELECT number, data FROM pieces WHERE reply = ?"
                    self._rescued.append(_Rescued(chunk, reply, list(db.execute(sql, (old_id,)))))

    def _restore_rescued(self, db: sqlite3.Connection) -> None:
        while self._rescued:
            chunk, reply, pieces = self._rescued[-1]
            with db:
                db.execute("DELETE FROM replies WHERE key = ?", reply[:1])
                new_id = db.execute(_INSERT_REPLY, reply).lastrowid or 0
                db.executemany(_INSERT_PIECE, [(new_id, *piece) for piece in pieces])
            chunk.id = new_id
            self._rescued.pop()

    def _running_ids(self) -> set[int]:
        return {chunk.id for chunk in self._open.copy()}  # the event loop may change the set

    def _connect(self) -> sqlite3.Connection:
        path = ":memory:"
        if self._folder:
            make_private_folder(self._folder)
            path = str(self._folder / _FILE_NAME)
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # its log takes the same mode
            self._opened_file = os.stat(path)
        db = sqlite3.connect(path, check_same_thread=False, isolation_level="IMMEDIATE")
        db.text_factory = bytes  # damage can turn a record into text that isn't UTF-8
        try:
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > _VERSION:
                raise ValueError(f"its format is version {version}, from a newer stepfuse")
            db.executescript("" if version else _TABLES)
            # A commit survives the process's death, and doesn't wait for the disk.
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            db.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = FAST;")
        except BaseException:
            db.close()
            raise
        return db

    def _find(self, db: sqlite3.Connection, key: bytes) -> tuple[Entry, JournalChunk] | None:
        self._expire(db)
        if not (row := db.execute("SELECT id, data FROM replies WHERE key = ?", (key,)).fetchone()):
            return None
        entry, chunk = _unsealed(row[1], Entry), JournalChunk(row[0], 0)
        sql = "SELECT number, data FROM pieces WHERE reply = ? ORDER BY number"
        for number, data in db.execute(sql, (chunk.id,)):
            if number != chunk.pieces:
                raise ValueError("a part of this reply is missing")
            choice, progress = _unsealed(data, tuple[int, Progress])
            entry.checkpoint.choices[choice].extend(progress)
            chunk.pieces += 1
        db.execute("UPDATE replies SET touched = ? WHERE id = ?", (time.time(), chunk.id))
        return entry, chunk

    def _write(self, batch: list[_Append]) -> None:
        def insert(db: sqlite3.Connection) -> None:
            for each in batch:
                chunk, each.pieces = each.chunk, 0
                sealed = (_sealed((o.choice, p)) for o in each.outputs for p in progress_of(o))
                while pieces := list(islice(sealed, _PIECES_AT_ONCE)):
                    self._spend(db, size := sum(map(len, pieces)) + 16 * len(pieces))
                    numbered = enumerate(pieces, chunk.pieces + each.pieces)
                    db.executemany(_INSERT_PIECE, [(chunk.id, *piece) for piece in numbered])
                    sql = "UPDATE replies SET touched = ?, bytes = bytes + ? WHERE id = ?"
                    db.execute(sql, (time.time(), size, chunk.id))
                    each.pieces += len(pieces)

        try:
            self._transact(insert)
        except UnavailableError as error:
            if len(batch) > 1:  # only those at fault fail
                for each in batch:
                    self._write([each])
                return
            batch[0].error = error
        for each in batch:
            each.chunk.pieces += each.pieces
            each.done = True

    def _spend(self, db: sqlite3.Connection, size: int) -> None:
        if size > self._room:
            self._prune(db, size)
        self._room -= size

    def _expire(self, db: sqlite3.Connection) -> None:
        old = db.execute("SELECT id FROM replies WHERE touched < ?", (time.time() - self._expiry,))
        running = self._running_ids()
        idle = [row for row in old.fetchall() if row[0] not in running]
        db.executemany("DELETE FROM replies WHERE id = ?", idle)

    def _prune(self, db: sqlite3.Connection, needed: int = 0) -> None:
        self._expire(db)
        (used,) = db.execute("SELECT total(bytes) FROM replies").fetchone()
        step, running = min(self._limit // 16, 2**20), self._running_ids()
        if used + needed > self._limit:
            for reply, size in db.execute(
                "SELECT id, bytes FROM replies ORDER BY touched"
            ).fetchall():
                if used + needed + step > self._limit and reply not in running:
                    db.execute("DELETE FROM replies WHERE id = ?", (reply,))
                    used -= size
        if used + needed > self._limit:
            raise ValueError(
                f"running replies need more than checkpoints.size, {self._limit} bytes"
            )
        self._room = min(int(self._limit - used), needed + step)


def _sealed(value: object) -> bytes:
    data = encoded(value)
    return zlib.crc32(data).to_bytes(4, "little") + data


def _unsealed(data: object, kind: type[T]) -> T:
    if not isinstance(data, bytes) or data[:4] != zlib.crc32(data[4:]).to_bytes(4, "little"):
        raise ValueError("this reply's record is damaged")
    return decoded(data[4:], kind)
