"""A script that renders a chat template as transformers does, under a limit of memory.

It reads `{template, contexts, memory_bytes, seconds}` as JSON and writes a text for each context
of variables, or exits with the cause. It runs as a process of its own, so that it can be stopped.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def render(request: dict[str, Any]) -> list[str]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = to_json
    functions = {
        "raise_exception": raise_exception,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    template = environment.from_string(request["template"], functions)
    return [template.render(context) for context in request["contexts"]]


def main() -> None:
    request = json.load(sys.stdin)
    resource.setrlimit(resource.RLIMIT_AS, (request["memory_bytes"],) * 2)
    # The kernel ends the process, even inside one long operation or after its parent has gone.
    signal.setitimer(signal.ITIMER_PROF, request["seconds"])
    try:
        sys.stdout.write(json.dumps(render(request)))
    except MemoryError:
        sys.exit(f"it needs more than {request['memory_bytes'] >> 20} MiB of memory")
    except Exception as error:  # A template can raise anything.
        sys.exit(str(error) or type(error).__name__)


if __name__ == "__main__":
    main()
