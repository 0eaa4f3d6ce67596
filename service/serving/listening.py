"""Where the app listens, and the thread in which it runs."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Iterator

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stampede.errors import BadInput, RunFailure
from stampede.service.serving.app import App, is_loopback

_SHORTEST_TOKEN, _LARGEST_HEAD = 8, 1 << 16
_SECONDS_OF_KEEP_ALIVE, _SECONDS_TO_FINISH = 75, 5


def token_for(host: str) -> str | None:
    """STAMPEDE_TOKEN, which any `host` but loopback needs."""
    token = os.environ.get("STAMPEDE_TOKEN", "").strip()
    if not (is_loopback(host) or len(token) >= _SHORTEST_TOKEN):
        raise BadInput(
            f"To listen on {host!r}, set STAMPEDE_TOKEN to a secret of {_SHORTEST_TOKEN} characters or more."
        )
    if not (token.isascii() and token.isprintable()):
        raise BadInput("STAMPEDE_TOKEN travels in a header of HTTP, so it must be printable ASCII.")
    return token or None


class _Http(HttpToolsProtocol):
    """Uvicorn's quick parser has no limit for a request's headers, which it reads before any token is checked."""

    _head_bytes: int | None = None  # while the headers are arriving

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _LARGEST_HEAD and not self.transport.is_closing():
                self.send_400_response(f"A request's headers may have at most {_LARGEST_HEAD:,} bytes.")


class Listener:
    """It has the port from the start, and clients that come early wait until the app runs. Port 0 takes a free one."""

    def __init__(self, host: str, port: int) -> None:
        self.token, is_v6 = token_for(host), ":" in host
        try:
            family = socket.AF_INET6 if is_v6 else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError, UnicodeError) as error:
            raise BadInput(f"Cannot listen on port {port} of {host}: {error}") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which the connections inherit
        self.url = f"http://{f'[{host}]' if is_v6 else host}:{self._socket.getsockname()[1]}"

    @contextlib.contextmanager
    def running(self, app: App) -> Iterator[asyncio.AbstractEventLoop]:
        """At the end, the requests that are under way are still answered."""
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            http=_Http,
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_SECONDS_OF_KEEP_ALIVE,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        server, loop = uvicorn.Server(config), (config.get_loop_factory() or asyncio.new_event_loop)()
        thread = threading.Thread(target=loop.run_until_complete, args=[server.serve([self._socket])], daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.005)
                if not thread.is_alive():
                    raise RunFailure(f"The server at {self.url} has not started.")
            yield loop
        finally:
            server.should_exit = True
            thread.join()
            loop.close()

    def close(self) -> None:
        self._socket.close()
