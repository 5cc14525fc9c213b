"""Who may ask. No web page may reach a server on its visitor's machine, even by rebinding DNS."""

import hmac
import ipaddress
import re
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from twinmac.server.errors import ApiError

_PORT = re.compile(r":\d*$")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]")).is_loopback
    return host.lower() == "localhost"


class Guard:
    """`is_local` says that the server listens on loopback, where it has only such names."""

    def __init__(self, app: ASGIApp, api_key: str | None, is_local: bool) -> None:
        self._app, self._api_key, self._is_local = app, api_key, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = scope["type"] == "http" and self._refusal(Headers(scope=scope), scope["path"])
        await (error.response() if error else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        host = headers.get("host", "")
        if self._is_local and not is_loopback(_PORT.sub("", host)):
            return ApiError(403, "this server answers only to localhost: check the Host header")
        if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            return ApiError(403, "pages from another origin may not use this server")
        if self._api_key and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return None
