"""What a request may hold. Any other field might change the answer, so it is refused."""

import json
import secrets
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from twinmac.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_CHOICES = 32
"""Of one request: its prompts times `n`."""
MAX_ALTERNATIVES = 20

_BOOKKEEPING = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
"""These change no answer."""
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "stop", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(_Strict):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    stop: str | list[str] | None = None
    ignore_eos: bool = False

    def sampling(self) -> list[dict[str, Any]]:
        """`generate`'s keywords, for each of the `n` answers to a prompt."""
        shared = {name: getattr(self, name) for name in _SAMPLING}
        shared["top_k"] = self.top_k and max(self.top_k, 0)
        shared |= {"top_p": 1, "top_k": 1} if self.top_p == 0 else {}
        shared["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        seed = secrets.randbits(63) if self.seed is None else self.seed
        return [shared | {"seed": (seed + it) % 2**64} for it in range(self.n)]


class CompletionRequest(Request):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = [self.prompt] if is_one else list(self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"a request has at most {MAX_CHOICES} prompts times n", "prompt")
        if self.best_of not in (None, self.n):
            raise ApiError(
                400, "best_of is not supported: ask for n answers and logprobs", "best_of"
            )
        return prompts


class Function(_Strict):
    name: Annotated[str, Field(min_length=1, max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class JsonSchema(_Strict):
    name: str | None = None
    description: str | None = None
    value: dict[str, Any] = Field({}, alias="schema")
    strict: bool | None = None


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ApiError(400, "json_schema goes with that type, and no other", "response_format")
        if self.json_schema:
            return self.json_schema.value
        return {"type": "object"} if self.type == "json_object" else None


class ChatRequest(Request):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool | None = None
    modalities: list[Literal["text"]] = ["text"]


R = TypeVar("R", bound=Request)


def parse(kind: type[R], body: bytes) -> tuple[R, dict[str, Any]]:
    """The request, and its fields as they came. A null is as good as no field."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is no number")

    try:
        fields = json.loads(body, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    fields = {
        name: it for name, it in fields.items() if it is not None and name not in _BOOKKEEPING
    }
    try:
        return kind.model_validate(fields), fields
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = [str(it)[:80] for it in first["loc"]] or ["the body"]
        cause = (
            "twinmac does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        )
        raise ApiError(400, f"{'.'.join(path)}: {cause}", path[0]) from None
