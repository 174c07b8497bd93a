"""The port, between the start of a server and its first request."""

import socket

import pytest

from stepfuse import ConfigError
from stepfuse.api.http.listener import bind

HOST = "127.0.0.1"


def port_of_a_server_that_has_just_ended():
    """It closed its connection first, so the kernel keeps that for a while."""
    with bind(HOST, 0) as listener:
        listener.listen()
        with socket.create_connection(address := listener.getsockname()) as client:
            listener.accept()[0].close()
            assert client.recv(1) == b""
    return address[1]


@pytest.mark.parametrize("restarted", [False, True])
def test_a_server_that_is_still_loading_holds_its_port(restarted):
    with bind(HOST, port_of_a_server_that_has_just_ended() if restarted else 0) as loading:
        address = loading.getsockname()
        with pytest.raises(ConfigError, match=f"port {address[1]}: Address already in use"):
            bind(*address).close()
        with pytest.raises(OSError):  # noqa: PT011 (refused, or on macOS unanswered)
            socket.create_connection(address, timeout=1).close()
        loading.listen()
        socket.create_connection(address).close()
