"""Checks that all ranks have the same code, settings and weights. Only hashes are compared."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import msgspec

from stepfuse.config.errors import ConfigError
from stepfuse.config.long_work import off_thread
from stepfuse.config.settings import Settings
from stepfuse.runtime.backends import startup
from stepfuse.runtime.distributed.ring import Ring
from stepfuse.runtime.models.files import fingerprint

# A model may lie elsewhere on each machine, and what concerns requests is rank 0's alone.
_SHARED = {
    "model": ("dtype", "quantize", "activations", "rope_scaling", "trust_remote_code"),
    "composition": ("preset", "kv", "paged_kv", "compiled_decode"),
    "distributed": ("mode", "timeout_seconds"),
}


def agreed_model(ring: Ring, settings: Settings, locate: Callable[[], Path]) -> Path:
    """Returns the model's folder on this machine. Raises a ConfigError that names what differs."""
    # Alone and first, since with another version all that follows may have another form.
    _compare(ring, {"version of stepfuse": _code()})
    facts: dict[str, object] = {
        f"version of {name}": metadata.version(name) for name in ("mlx", "mlx-lm")
    }
    facts["kind of device"] = startup.start().kind
    for table, names in _SHARED.items():
        facts |= {f"{table}.{name}": getattr(getattr(settings, table), name) for name in names}
    _compare(ring, facts)
    if settings.distributed.local_ranks:  # they read the same files, once rank 0 has fetched them
        folder = None if ring.rank else locate()
        ring.gather()
        return folder or locate()
    folder = locate()
    weights = off_thread(partial(fingerprint, folder, whole=True))
    by_layer = folder / "kv_config.json"
    kv = by_layer.read_bytes().split() if by_layer.exists() else None
    _compare(ring, {"model's weights or config.json": weights, by_layer.name: kv})
    return folder


def number_for(value: object) -> int:
    digest = hashlib.sha256(msgspec.json.encode(value)).digest()
    return int.from_bytes(digest[:8], signed=True)


def _compare(ring: Ring, facts: dict[str, object]) -> None:
    first, *others = ring.gather([number_for(value) for value in facts.values()])
    for rank, own in enumerate(others, 1):
        for name, ours, theirs in zip(facts, first, own, strict=True):
            if ours != theirs:
                raise ConfigError(f"distributed: rank {rank} and rank 0 differ in their {name}")


@cache
def _code() -> str:
    """Builds from different commits may have the same version number."""
    digest = hashlib.sha256(metadata.version("stepfuse").encode())
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        digest.update(path.read_bytes() if path.suffix in (".py", ".c", ".h", ".cu") else b"")
    return digest.hexdigest()
