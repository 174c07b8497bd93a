"""Logs what is dropped from requests: the hints that docs/http.md lists, and likely mistakes."""

from functools import lru_cache

from stepfuse.config.log import log


@lru_cache(maxsize=256)
def dropped(kind: str) -> None:
    """Logs each kind once, since agents send the same hints with every request."""
    log.info("dropping a hint, here and in later requests", hint=kind)


@lru_cache(maxsize=256)
def warn_once(problem: str) -> None:
    """For a likely mistake in a request that is served anyway. It must not quote the request."""
    log.warning(problem)
