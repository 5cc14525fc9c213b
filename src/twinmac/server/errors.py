"""Errors in OpenAI's form."""

from typing import Any

from fastapi.responses import Response

from twinmac.server.encoding import json_response

_KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": _KINDS.get(self.status, kind)}
        return {"error": error | {"param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
        return json_response(self.body(), self.status, headers.get(self.status))
