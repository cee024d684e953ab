"""The page's HTTP server. It listens only on loopback, at a secret path, and rejects other origins."""

import secrets
import socket
from collections.abc import Awaitable, Callable
from inspect import get_annotations
from pathlib import Path
from threading import Lock
from typing import Protocol

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from groundling.errors import InputError
from groundling.reporting import state_rendering

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 8_000_000
STATIC_DIRECTORY = Path(__file__).with_name("static")
STATE_STYLESHEET = Path(state_rendering.__file__).with_name("pictures.css")
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class PageController(Protocol):
    """A page's backend. The page calls the methods in `endpoints`, with JSON that fits their annotations."""

    @property
    def page_name(self) -> str: ...
    @property
    def endpoints(self) -> tuple[str, ...]: ...
    def get_video_path(self, index: int) -> Path | None: ...


def _build_json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _build_route(controller: PageController, name: str, lock: Lock) -> Route:
    """Return a POST route that calls the method `name` of `controller` while holding `lock`."""
    method = getattr(controller, name)
    fields = [
        (field, annotation) for field, annotation in get_annotations(method).items() if field != "return"
    ]
    decoder = msgspec.json.Decoder(msgspec.defstruct(name, fields))

    def call_method(body: bytes) -> Response:
        try:
            with lock:
                return _build_json_response(method(**msgspec.structs.asdict(decoder.decode(body))))
        except (InputError, OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            return _build_json_response({"error": str(error).removeprefix("row 1: ")}, 400)

    async def handle_request(request: Request) -> Response:
        if int(request.headers.get("content-length", MAX_REQUEST_BYTES)) >= MAX_REQUEST_BYTES:
            return _build_json_response(
                {"error": f"the request exceeds {MAX_REQUEST_BYTES:,} bytes; send less"}, 413
            )
        return await run_in_threadpool(call_method, await request.body())

    return Route(f"/{name}", handle_request, methods=["POST"])


class PageServer:
    def __init__(self, port: int) -> None:
        """Bind `port` immediately, so that a port in use is reported before any training."""
        try:
            self._socket = socket.create_server((HOST, port))
        except (OSError, OverflowError) as error:
            raise InputError(
                f"port {port} cannot be used ({error}); choose another, or leave it out"
            ) from None
        self._socket.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )  # avoids a 40 ms delay per response
        self._secret = secrets.token_urlsafe(18)
        self.url = f"http://{HOST}:{self._socket.getsockname()[1]}/{self._secret}/"

    def close(self) -> None:
        self._socket.close()

    async def _authorize_request(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        host = request.headers.get("host", "")
        secret = request.scope["path"].removeprefix("/").partition("/")[0]
        is_authorized = (
            host.partition(":")[0] in (HOST, "localhost")  # prevents DNS rebinding
            and request.headers.get("origin", f"http://{host}") == f"http://{host}"
            and secrets.compare_digest(secret.encode(errors="replace"), self._secret.encode())
        )
        response = (
            await call_next(request)
            if is_authorized
            else _build_json_response({"error": "open the address that was printed"}, 403)
        )
        response.headers.update(SECURITY_HEADERS)
        return response

    def serve_page(self, controller: PageController) -> None:
        def serve_video(request: Request) -> Response:
            try:
                path = controller.get_video_path(request.path_params["index"])
            except InputError:
                path = None
            return FileResponse(path) if path else Response(status_code=404)

        lock = Lock()
        routes = [
            Route("/", lambda _: FileResponse(STATIC_DIRECTORY / f"{controller.page_name}.html")),
            Route("/pictures.css", lambda _: FileResponse(STATE_STYLESHEET)),
            Route("/video/{index:int}", serve_video),
            *(_build_route(controller, name, lock) for name in controller.endpoints),
            Mount("/static", StaticFiles(directory=STATIC_DIRECTORY)),
        ]
        authorization = Middleware(BaseHTTPMiddleware, self._authorize_request)
        app = Starlette(routes=[Mount(f"/{self._secret}", routes=routes)], middleware=[authorization])
        config = uvicorn.Config(
            app, log_level="error", ws="none", proxy_headers=False, timeout_graceful_shutdown=1
        )
        uvicorn.Server(config).run([self._socket])
