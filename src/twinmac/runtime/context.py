"""How long a text may be."""

from twinmac.compiler.model import CHECKING_TOKENS, MAX_CONTEXT
from twinmac.errors import TwinmacError, require_count, require_range
from twinmac.models.graph import Graph
from twinmac.runtime import defaults


def choose_context(graph: Graph, context: int | None) -> int:
    limit = min(graph.max_positions, MAX_CONTEXT)
    if context is None:
        return min(defaults.CONTEXT, limit)
    require_range("context", context, 1, limit)
    return int(context)


def check_lengths(prompt_tokens: int, new_tokens: int, context: int, guesses: int = 0) -> None:
    require_count("prompt-tokens", prompt_tokens)
    require_count("new-tokens", new_tokens)
    require_range("guesses", guesses, 0, CHECKING_TOKENS[-1] - 1)
    if prompt_tokens + (new_tokens := new_tokens + guesses) > context:
        raise TwinmacError(
            f"{prompt_tokens:,} + {new_tokens:,} tokens do not fit the context of {context:,}: "
            "use fewer, or raise the context"
        )
