"""JSON on the wire. It is all ASCII, so a lone surrogate or a line separator breaks nothing."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi.responses import Response


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def event(body: Any) -> bytes:
    return b"data: %s\n\n" % json.dumps(body).encode()
