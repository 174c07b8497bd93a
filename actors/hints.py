"""Logs the hints that requests give and that are dropped. docs/http.md lists their kinds."""

from functools import lru_cache

from stepfuse.config.log import log


@lru_cache(maxsize=256)
def dropped(kind: str) -> None:
    """Logs each kind once, since agents send the same hints with every request."""
    log.info("dropping a hint, here and in later requests", hint=kind)
