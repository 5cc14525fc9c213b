"""One request for answers, from its body to its last byte."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from twinmac.errors import TwinmacError
from twinmac.host.progress import say
from twinmac.server import requests
from twinmac.server.choices import Choice, Chunk
from twinmac.server.encoding import event, json_response
from twinmac.server.engine import Engine
from twinmac.server.errors import ApiError
from twinmac.server.metrics import Metrics

PATIENCE_SECONDS = 30.0
"""For the body to come, and for the client to read each chunk."""
_LEFT = 499
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Endpoint(NamedTuple):
    request: type[requests.Request]
    choices: Callable[[Any, Any, dict[str, Any]], list[Choice]]
    id_prefix: str
    whole_kind: str
    chunk_kind: str


class Exchange(Response):
    """`names` are those to which the model answers."""

    def __init__(
        self, endpoint: Endpoint, engine: Engine, metrics: Metrics, names: Collection[str]
    ) -> None:
        super().__init__()
        self._endpoint, self._engine, self._metrics, self._names = endpoint, engine, metrics, names
        self._choices: list[Choice] = []
        self._places, self._prompts, self._is_streaming = 0, slice(0), False
        self._began_s = time.perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send, status = scope, receive, send, 500
        try:
            status = await self._serve()
        except (ClientDisconnect, TimeoutError):
            status = _LEFT
        finally:
            for choice in self._choices:
                choice.answer.close()
            self._engine.reserve(-self._places)
            self._account(status)

    async def _serve(self) -> int:
        try:
            request = await self._begin()
            answering = asyncio.ensure_future(self._answer(request))
            leaving = asyncio.ensure_future(
                self._receive()
            )  # Only a disconnection is left to come.
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                answering.cancel()
            with suppress(asyncio.CancelledError):
                return await answering
            return _LEFT
        except ApiError as error:
            if self._is_streaming:
                await self._write(event(error.body()), is_last=True)
            else:
                await error.response()(self._scope, self._receive, self._patiently)
            return error.status

    async def _begin(self) -> requests.Request:
        try:
            body = await asyncio.wait_for(self._read_body(), PATIENCE_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body did not come within {PATIENCE_SECONDS:g} s") from None
        request, fields = requests.parse(self._endpoint.request, body)
        if request.model and request.model not in self._names:
            served = self._engine.model.source.name
            raise ApiError(
                404, f"this server has only the model {served}", "model", "model_not_found"
            )
        prompts = request.prompts() if isinstance(request, requests.CompletionRequest) else [None]
        self._engine.reserve(len(prompts) * request.n)
        self._places, self._prompts = len(prompts) * request.n, slice(None, None, request.n)
        try:
            model = self._engine.model
            self._choices = await run_in_threadpool(self._endpoint.choices, model, request, fields)
        except TwinmacError as error:
            raise ApiError(400, str(error)) from None
        return request

    async def _read_body(self) -> bytes:
        request, body, most = (
            HttpRequest(self._scope, self._receive),
            bytearray(),
            requests.MAX_BODY_BYTES,
        )
        too_long = ApiError(413, f"a body has at most {most:,} bytes")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_long
        async for part in request.stream():
            body += part
            if len(body) > most:
                raise too_long
        return bytes(body)

    async def _answer(self, request: requests.Request) -> int:
        endpoint, name = self._endpoint, self._engine.model.source.name
        head = {
            "id": endpoint.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": name,
        }
        kept: list[list[Chunk]] = [[] for _ in self._choices]
        counts = request.stream_options.include_usage
        frame = head | {"object": endpoint.chunk_kind} | ({"usage": None} if counts else {})
        async with aclosing(self._timed_chunks()) as news:
            async for chunks in news:
                if request.stream:
                    await self._write(b"".join(event(frame | {"choices": [it]}) for it in chunks))
                for chunk in () if request.stream else chunks:
                    kept[chunk["index"]].append(chunk)
        if request.stream:
            usage = event(frame | {"choices": [], "usage": self._usage()}) if counts else b""
            await self._write(usage + b"data: [DONE]\n\n", is_last=True)
        else:
            choices = [it.whole(own) for it, own in zip(self._choices, kept, strict=True)]
            body = head | {
                "object": endpoint.whole_kind,
                "choices": choices,
                "usage": self._usage(),
            }
            await json_response(body)(self._scope, self._receive, self._patiently)
        return 200

    async def _timed_chunks(self) -> AsyncGenerator[list[Chunk], None]:
        async with aclosing(self._engine.chunks(self._choices)) as news:
            first = await anext(news)
            self._metrics.first_token.observe(time.perf_counter() - self._began_s)
            yield first
            async for chunks in news:
                yield chunks

    async def _write(self, body: bytes, is_last: bool = False) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self._patiently(
                {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
            )
        await self._patiently(
            {"type": "http.response.body", "body": body, "more_body": not is_last}
        )

    async def _patiently(self, message: Message) -> None:
        with anyio.fail_after(PATIENCE_SECONDS):
            await self._send(message)

    def _usage(self) -> dict[str, Any]:
        answers = [it.answer for it in self._choices[self._prompts]]
        prompt, written = (
            sum(len(it.prompt_ids) for it in answers),
            sum(it.tokens for it in self._choices),
        )
        cached = sum(
            max(len(it.prompt_ids) - it.prefill.tokens, 0) for it in answers if it.token_ids
        )
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
        }
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def _account(self, status: int) -> None:
        usage, seconds = self._usage(), time.perf_counter() - self._began_s
        self._metrics.requests.labels(status).inc()
        for kind in ("prompt", "completion"):
            self._metrics.tokens.labels(kind).inc(usage[f"{kind}_tokens"])
        tokens = "{prompt_tokens} + {completion_tokens} tokens".format(**usage)
        say(f"{self._scope['path']} {status}: {tokens} in {seconds:.2f} s")
