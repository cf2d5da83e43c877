"""Serves the page to this machine alone, and only to whoever has its address."""

import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dnc_ext.errors import failing_as

ADDRESS, NAMES = "127.0.0.1", ("127.0.0.1", "localhost")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guarded:
    """Other users of this machine lack the token. Another site that the browser has open gives
    itself away by its Origin or, if its name leads to this machine, by the Host.

    The Host may have any port, since an SSH tunnel can change it.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = Router([Mount(f"/{token}", app)]), token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        refusal = PlainTextResponse("Open the whole address that dnc label printed.", 403)
        await (self._app if self._admits(scope) else refusal)(scope, receive, with_headers)

    def _admits(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host, token = headers.get("host", ""), scope["raw_path"][1:].partition(b"/")[0]
        return (
            host.partition(":")[0] in NAMES
            and headers.get("origin", f"http://{host}") == f"http://{host}"
            and secrets.compare_digest(token, self._token)
        )


@contextmanager
def serving(app: ASGIApp, port: int = 0) -> Iterator[str]:
    """Yields the page's address. Port 0 is any free one.

    The server has a thread of its own, which leaves Ctrl-C to the work on the main one.
    """
    with failing_as(f"cannot listen on port {port}", OSError, remedy="leave out --port"):
        listener = socket.create_server((ADDRESS, port))
    # Accepted sockets inherit it. Without it, each answer's body waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    token = secrets.token_hex(16)
    config = uvicorn.Config(
        Guarded(app, token),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],))
    with listener:
        address = f"http://{ADDRESS}:{listener.getsockname()[1]}/{token}/"
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()
