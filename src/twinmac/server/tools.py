"""The calls that a request allows, and the schemas that force one."""

import json
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry

from twinmac.models.text.call_syntax import Call, Untyped
from twinmac.server.errors import ApiError
from twinmac.server.requests import ChatRequest, Function

_KEYWORDS_OF_KIND = ("type", "enum", "const", "anyOf", "oneOf")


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

    def checked(self, found: list[Call]) -> list[tuple[str, str]]:
        """Their names, and their arguments in JSON; none if any is not sound."""
        with suppress(Exception):  # The validator raises what it likes for a bad schema.
            calls = []
            for name, arguments in found:
                function = self.functions[name]
                # With an empty registry it fetches no reference.
                validator = Draft202012Validator(_arguments(function), registry=Registry())
                arguments = _typed(arguments, validator)
                if function.strict:
                    validator.validate(arguments)
                calls.append((name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
            return calls
        return []


def _typed(arguments: dict[str, Any], validator: Any) -> dict[str, Any]:
    """An untyped argument is JSON if it parses, unless its schema wants another kind of value."""
    parsed = {}
    for key, text in arguments.items():
        with suppress(ValueError):
            if isinstance(text, Untyped) and not isinstance(value := json.loads(text), str):
                json.dumps(value, allow_nan=False)
                parsed[key] = value
    with suppress(Exception):  # A bad schema has no say.
        for error in validator.iter_errors(dict(parsed)) if parsed else ():
            if len(error.path) == 1 and error.validator in _KEYWORDS_OF_KIND:
                parsed.pop(error.path[0], None)
    return arguments | parsed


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
