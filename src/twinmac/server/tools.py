"""Tools on their way into a prompt, and the schemas that force a call."""

import json
import re
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry

from twinmac.models.text import TextSpec
from twinmac.models.text.messages import Message, joined
from twinmac.server.errors import ApiError
from twinmac.server.requests import ChatRequest, Function

CALL_START, CALL_END = "<tool_call>", "</tool_call>"

_INSTRUCTIONS = (
    "You may call these functions:\n{}\n"
    f'To call one, write {CALL_START}{{{{"name": NAME, "arguments": ARGUMENTS}}}}{CALL_END}.'
)


class Calling:
    """What a request allows. `schema` is for the whole answer, or a `named` call's arguments."""

    def __init__(self, request: ChatRequest) -> None:
        choice, answer = request.tool_choice, request.response_format.wanted()
        self.functions = {it.function.name: it.function for it in request.tools if choice != "none"}
        self.is_parallel = request.parallel_tool_calls
        self.named = None if isinstance(choice, str) else choice.function.name
        if (self.named and self.named not in self.functions) or (
            choice == "required" and not self.functions
        ):
            raise ApiError(
                400, "tool_choice needs a function that is among the tools", "tool_choice"
            )
        self.schema = answer
        if self.named:
            self.schema = _arguments(self.functions[self.named])
        elif choice == "required" or (self.functions and answer is not None):
            options = [_call(it, number) for number, it in enumerate(self.functions.values())]
            others = [] if choice == "required" else [_rooted(answer or {}, "answer")]
            self.schema = {"anyOf": options + others}

    def calls_in(self, text: str) -> list[tuple[str, str]]:
        """The names and arguments in the JSON of a call or a list; none if any is not sound."""
        with suppress(Exception):  # The validator raises what it likes for a bad schema.
            found, calls = json.loads(text), []
            for call in found if isinstance(found, list) else [found]:
                if call.keys() - {"type", "name", "arguments", "parameters"}:
                    return []
                function = self.functions[call["name"]]
                arguments = call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                # With an empty registry it fetches no reference.
                schema = _arguments(function) if function.strict else {"type": "object"}
                Draft202012Validator(schema, registry=Registry()).validate(arguments)
                calls.append(
                    (function.name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
                )
            return calls
        return []


def for_template(
    messages: list[Message], tools: list[Any] | None, spec: TextSpec
) -> tuple[list[Message], list[Any] | None]:
    """A template that knows nothing of tools gets them as text, in Qwen's form."""
    messages = list(map(_as_templates_expect, messages))
    if re.search(r"\btools\b", spec.tool_template or spec.chat_template or ""):
        return messages, tools or None
    messages = list(map(_in_words, messages))
    if tools:
        listed = _INSTRUCTIONS.format("\n".join(json.dumps(it["function"]) for it in tools))
        own = [_text(messages.pop(0))] if messages[0].get("role") == "system" else []
        messages.insert(0, {"role": "system", "content": "\n\n".join([*own, listed])})
    return messages, None


def _as_templates_expect(message: Message) -> Message:
    message = message | ({"role": "system"} if message.get("role") == "developer" else {})
    if not (calls := message.get("tool_calls")):
        return {key: it for key, it in message.items() if key != "tool_calls"}
    try:
        calls = [it | {"function": _with_objects(it["function"])} for it in calls]
    except (TypeError, KeyError):
        raise ApiError(400, "each of tool_calls needs a function with a name", "messages") from None
    return message | {"tool_calls": calls}


def _with_objects(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"] if "arguments" in function else {}  # noqa: SIM401
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)  # pyright: ignore[reportArgumentType]
    return {"name": function["name"], "arguments": arguments}


def _in_words(message: Message) -> Message:
    if message.get("role") == "tool":
        return {"role": "user", "content": f"<tool_response>{_text(message)}</tool_response>"}
    if calls := message.get("tool_calls"):
        words = (f"{CALL_START}{json.dumps(it['function'])}{CALL_END}" for it in calls)
        return {"role": message.get("role"), "content": _text(message) + "\n".join(words)}
    return message


def _text(message: Message) -> str:
    content = joined(message).get("content") or ""
    if not isinstance(content, str):
        raise ApiError(400, "a message's content must be text", "messages")
    return content


def _arguments(function: Function) -> dict[str, Any]:
    return {"type": "object"} | (function.parameters or {"additionalProperties": False})


def _rooted(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """Its references to `#` still mean itself, inside another schema."""
    return {"$id": f"urn:twinmac:{name}"} | {
        key: it for key, it in schema.items() if key != "$schema"
    }


def _call(function: Function, number: int) -> dict[str, Any]:
    parts = {
        "name": {"const": function.name},
        "arguments": _rooted(_arguments(function), str(number)),
    }
    return {
        "type": "object",
        "properties": parts,
        "required": list(parts),
        "additionalProperties": False,
    }
