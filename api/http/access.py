"""Who may call: API keys, and the names and origins that a server answers to."""

import hashlib
import hmac
import ipaddress
import os
import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from stepfuse.actors.types import Caller
from stepfuse.api.http.errors import Refused
from stepfuse.config.errors import ConfigError
from stepfuse.config.settings import KEY_PATTERN, ServerSettings

KEYS_VARIABLE = "STEPFUSE_API_KEYS"


def api_keys(settings: ServerSettings) -> set[str]:
    """Those of the settings and those of the environment."""
    if (listed := os.environ.get(KEYS_VARIABLE)) is None:
        return set(settings.api_keys)
    keys = [key.strip() for key in listed.split(",")]
    # An empty one is most likely a secret that failed to arrive, and must not open the server.
    if not all(re.search(KEY_PATTERN, key) for key in keys):
        raise ConfigError(f"{KEYS_VARIABLE} takes keys of visible ASCII, with commas between them")
    return {*settings.api_keys, *keys}


class Keys:
    def __init__(self, settings: ServerSettings) -> None:
        self._digests = [_digest(key) for key in api_keys(settings)]
        self._scoped, limits = not settings.share_prefixes, settings.limits
        halved = max(limits.queue // 2, 1) if len(self._digests) > 1 else None
        self._share = limits.queue_per_caller or halved

    def caller(self, scope: Scope) -> Caller:
        """With no keys set, callers are told apart by their address and by any key they send."""
        sent = {_digest(key): key for key in _keys_sent(Headers(scope=scope))}
        if not self._digests:
            address, key = (scope.get("client") or ("",))[0], next(iter(sent.values()), "")
            return Caller(f"{address} {_digest(key)}", key, "", self._share)
        # Digests have one length, and every pair is compared, so the time says nothing.
        known = [one for one in sent for own in self._digests if hmac.compare_digest(one, own)]
        if not known:
            problem = "the API key is wrong" if sent else "an API key is needed"
            raise Refused(
                401, f"{problem}: send it as a bearer token, or as x-api-key", "invalid_api_key"
            )
        return Caller(known[0], sent[known[0]], f"key {known[0][:32]}" * self._scoped, self._share)

    def admits(self, scope: Scope) -> bool:
        try:
            self.caller(scope)
        except Refused:
            return False
        return True


def _keys_sent(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else "")
    return [key for key in given if key]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def check_names(scope: Scope, settings: ServerSettings) -> None:
    """Any page in a browser can send requests to loopback, and can have its own name lead there."""
    headers = Headers(scope=scope)
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    own = {settings.host.lower(), *settings.allowed_hosts}
    if not (is_loopback(name := _name_in(f"//{host}")) or name in own or "*" in own):
        raise Refused(403, f"the host {host[:100]!r} is not in server.allowed_hosts")
    if origin is None or origin.partition("://")[2].lower() == host.lower():
        return
    proxied = _name_in(origin) in settings.allowed_hosts
    if not (proxied or {origin, "*"} & {*settings.cors_origins}):
        raise Refused(403, f"the origin {origin[:100]!r} is not in server.cors_origins")


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
