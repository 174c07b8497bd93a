"""The listening socket, and TLS on it."""

import errno
import resource
import socket
import ssl
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from stepfuse.config.errors import ConfigError
from stepfuse.config.settings import ServerSettings


class Listener(socket.socket):
    """Remembers its connections, since hypercorn can't close one whose client doesn't read."""

    def __init__(self, family: int, kind: int, protocol: int) -> None:
        super().__init__(family, kind, protocol)
        self._accepted: WeakValueDictionary[Any, socket.socket] = WeakValueDictionary()
        self._failed = False

    def reserve(self, address: Any) -> None:
        """Binds so that no other server can, though this one listens only after its load.

        Linux lets any sockets with `SO_REUSEADDR` share a port until one of them listens.
        """
        try:
            self.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            self._allow_reuse(True)  # it may be only the last server's closed connections
            self.bind(address)
            self._allow_reuse(False)

    def listen(self, backlog: int = socket.SOMAXCONN, /) -> None:
        self._allow_reuse(True)  # connections inherit it, and so won't hold up the next server
        super().listen(backlog)

    def accept(self) -> tuple[socket.socket, Any]:
        # Out of files, asyncio means to pause, but first fails and logs a backlog's worth of times.
        if self._failed:
            self._failed = False
            raise BlockingIOError
        try:
            connection, address = super().accept()
        except OSError as error:
            self._failed = not isinstance(error, BlockingIOError)
            raise
        self._accepted[address[:2]] = connection
        return connection, address

    def drop(self, client: tuple[str, int]) -> None:
        with suppress(KeyError, OSError):
            connection = self._accepted[client]
            # With no lingering, closing it discards what is unsent.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.shutdown(socket.SHUT_RDWR)

    def _allow_reuse(self, allowed: bool) -> None:
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, allowed)


def allow_many_sockets() -> None:
    """Shells start with as few as 256 open files. macOS may refuse more than 10,240."""
    for wanted in (10240, 65536):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < limit:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def bind(host: str, port: int) -> Listener:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"server.host {host!r} is not an address: {error}") from None
    listener = Listener(family, kind, protocol)
    try:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.reserve(address)
    except OSError as error:
        listener.close()
        raise cannot_listen(host, port, error) from None
    return listener


def cannot_listen(host: str, port: int, error: OSError) -> ConfigError:
    problem = f"can't listen on {host} port {port}: {error.strerror}"
    return ConfigError(f"{problem}; see --host and --port")


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.tls_certificate is None or settings.tls_key is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # Not HTTP/2, where dropping one stalled stream would cut its neighbours too.
    context.set_alpn_protocols(["http/1.1"])
    files = [Path(name).expanduser() for name in (settings.tls_certificate, settings.tls_key)]
    try:
        context.load_cert_chain(files[0], files[1], password="")
    except OSError as error:
        raise ConfigError(
            "server.tls_certificate and server.tls_key must be a matching pair of PEM files, with "
            f"no password: {files[0]} and {files[1]}: {error.strerror}"
        ) from None
    return context
