"""The notations in which models write calls.

A reader takes calls from the start of a text, and raises ValueError or RecursionError if there are
none. It evaluates nothing, and its time is linear in the text.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

GEMMA_QUOTE, MISTRAL_ARGUMENTS = '<|"|>', "[ARGS]"

_NAME = r"([^\s,(){}\[\]]+)"
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPES = dict(zip("ntrbf\\/'\"", "\n\t\r\b\f\\/'\"", strict=True))


class Call(NamedTuple):
    name: Any
    arguments: Any


class Untyped(str):
    """An argument of which only the schema can say whether it is a text or JSON."""


class Cursor:
    """`at` is how much of a text has been read."""

    def __init__(self, text: str) -> None:
        self._text, self.at = text, 0

    def accept(self, pattern: str) -> re.Match[str] | None:
        """What comes next, after any white space."""
        found = re.compile(rf"\s*(?!\s)(?:{pattern})", re.DOTALL).match(self._text, self.at)
        self.at = found.end() if found else self.at
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if not (found := self.accept(pattern)):
            raise ValueError(f"expected {pattern}")
        return found

    def json(self) -> Any:
        self.accept("")
        value, self.at = json.JSONDecoder().raw_decode(self._text, self.at)
        return value

    def items(self, item: Callable[[], Any], closer: str) -> list[Any]:
        """With commas between them, up to a closing bracket."""
        found = []
        while not self.accept(re.escape(closer)):
            found.append(item())
            self.expect(f",|(?={re.escape(closer)})")
        return found

    def literal(self) -> Any:
        """A value as Python, JSON or Gemma 4 writes it."""
        if (text := self._string()) is not None:
            return text
        if opener := self.accept(r"([\[(])"):
            return self.items(self.literal, "]" if opener[1] == "[" else ")")
        if self.accept("{"):
            return dict(self.items(self._member, "}"))
        word = self.expect(r"([\w.+-]+)")[1].lower()
        return _WORDS[word] if word in _WORDS else json.loads(word)

    def _member(self) -> tuple[str, Any]:
        key = self._string()
        key = self.expect(r"[^:,{}]+")[0].strip() if key is None else key
        self.expect(":")
        return key, self.literal()

    def _string(self) -> str | None:
        if raw := self.accept("{0}(.*?){0}".format(re.escape(GEMMA_QUOTE))):
            return raw[1]
        # LFM2.5's template escapes nothing, so a string may hold a line end or an apostrophe.
        if quoted := self.accept(r"""(['"])((?:\\.|(?!\1)[^\\]|\b\1\b)*)\1"""):
            text = re.sub(r"\\(x\w\w|u\w{4}|U00\w{6}|.)", _unescaped, quoted[2])
            return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON writes pairs.
        return None


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    is_number = re.fullmatch(r".[0-9a-fA-F]+", code)
    return chr(int(code[1:], 16)) if is_number else _ESCAPES.get(code, escape[0])


def read_json(cursor: Cursor) -> list[Call]:
    """`{"name": "f", "arguments": {"a": 1}}`, or a list of them."""
    found = cursor.json()
    return list(map(_call_of, found if isinstance(found, list) else [found]))


def read_open_list(cursor: Cursor) -> list[Call]:
    """The same list, after its opening bracket."""
    return list(map(_call_of, cursor.items(cursor.json, "]")))


def _call_of(found: Any) -> Call:
    keys = found.keys() if isinstance(found, dict) else {"?"}
    if keys - {"type", "name", "arguments", "parameters", *["id"] * ("arguments" in keys)}:
        raise ValueError("this JSON is no call")
    arguments = found.get("arguments", found.get("parameters", {}))
    return Call(found.get("name"), json.loads(arguments) if type(arguments) is str else arguments)


def read_python(cursor: Cursor) -> list[Call]:
    """`[f(a=1), g()]`"""

    def keyword() -> tuple[str, Any]:
        return cursor.expect(r"([^\s=,()]+)\s*=")[1], cursor.literal()

    def call() -> Call:
        return Call(cursor.expect(rf"{_NAME}\(")[1], dict(cursor.items(keyword, ")")))

    cursor.expect(r"\[")
    return cursor.items(call, "]")


def read_xml(cursor: Cursor) -> list[Call]:
    """`<function=f><parameter=a>1</parameter></function>`, with each part on a line."""
    name, arguments = cursor.expect(r"<function=([^>\n]+)>")[1], {}
    while not cursor.accept("</function>"):
        found = cursor.expect(
            r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*<(?:parameter=|/function>))"
        )
        arguments[found[1]] = Untyped(found[2])
    return [Call(name, arguments)]


def read_gemma(cursor: Cursor) -> list[Call]:
    """`call:f{a:1}`"""
    return [Call(cursor.expect(rf"call:{_NAME}(?=\s*{{)")[1], cursor.literal())]


def read_mistral(cursor: Cursor) -> list[Call]:
    """`f[ARGS]{"a": 1}`"""
    return [Call(cursor.expect(rf"{_NAME}\s*{re.escape(MISTRAL_ARGUMENTS)}")[1], cursor.json())]


# A writer gives a text for each pair of marks.


def write_json(calls: Sequence[Call]) -> list[str]:
    return [json.dumps(it._asdict(), ensure_ascii=False) for it in calls]


def write_json_lines(calls: Sequence[Call]) -> list[str]:
    return [f"\n{it}\n" for it in write_json(calls)]


def write_json_list(calls: Sequence[Call]) -> list[str]:
    return [f"[{', '.join(write_json(calls))}]"]


def write_python(calls: Sequence[Call]) -> list[str]:
    def keywords(arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return repr(arguments)
        return ", ".join(f"{key}={value!r}" for key, value in arguments.items())

    return [f"[{', '.join(f'{it.name}({keywords(it.arguments)})' for it in calls)}]"]
