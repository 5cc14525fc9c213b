"""Growing a tree of guesses, for `host.native`. `guessing` says how it works."""

from typing import Any

import numpy as np

from twinmac.host.jit import Record, inline, kernel
from twinmac.runtime import kernels
from twinmac.runtime.guessing import (
    BRANCHES,
    CHOICES,
    DRAFT,
    LOOK_UPS,
    ORDERS,
    STORED,
    TEXT,
)
from twinmac.spec.layout import GROUP

_SOURCES, _ORDER_INDICES = np.array([(it, ORDERS.index(order)) for it, order in LOOK_UPS]).T.copy()
_COUNT = len(LOOK_UPS)
_ORDERS = np.array(ORDERS)
_MIX = np.uint64(0x9E3779B97F4A7C15)
_FADING = 0.75
"""What is left of the text's earlier continuations, each time that a context comes again."""
_SHORT_MATCH, _LONG_MATCH = LOOK_UPS.index((TEXT, 1)), LOOK_UPS.index((TEXT, 5))
_PRIOR_MATCHES = 20
"""Long matches are first taken to break once in so many tokens."""
_SHARE_BITS = 9
_LEAST_SHARE = 2.0**-_SHARE_BITS
_SHARPNESS = 1.5
"""Top choices are noted as at a temperature of two thirds."""


@inline
def _hash_contexts(tree: Record, node: int, text: Any, length: int) -> None:
    """Of the last few tokens up to a node, for each order. Node 0 is the end of the text."""
    mixed, index, at = np.uint64(0), 0, node
    for order in range(1, ORDERS[-1] + 1):
        if at:
            token, at = tree.tokens[at], tree.parents[at]
        else:
            length -= 1
            token = text[length] if length >= 0 else -1
        mixed = (mixed + np.uint64(token + 2)) * _MIX
        mixed ^= mixed >> np.uint64(29)
        if order == _ORDERS[index]:
            tree.hashes[node, index] = mixed
            index += 1


@inline
def _find(table: Any, tree: Record, node: int, look_up: int) -> tuple[int, int]:
    """Where a context's entry is, or else the lesser of the two that it may take; and its key."""
    mixed = (tree.hashes[node, _ORDER_INDICES[look_up]] + np.uint64(look_up)) * _MIX
    place, key = np.int64(mixed >> np.uint64(40)) & len(table) - 1, np.uint32(mixed) | np.uint32(1)
    first, second = table[place], table[place ^ 1]
    takes_second = second.key == key or (first.key != key and second.count < first.count)
    return place ^ takes_second, key


@kernel
def _add(table: Any, tree: Record, node: int, source: int, count: int) -> None:
    """Note that `count` of the tree's `found` tokens came after a node, with their `shares`."""
    for look_up in range(_COUNT):
        if _SOURCES[look_up] != source:
            continue
        place, key = _find(table, tree, node, look_up)
        entry = table[place]
        kept = 0.0 if entry.key != key or source == DRAFT else _FADING if source == TEXT else 1.0
        entry.key, entry.count = key, entry.count * kept + 1
        for choice in range(CHOICES):
            entry.shares[choice] *= kept
        for index in range(count):
            token, share, least = tree.found[index], tree.shares[index], 0
            for choice in range(CHOICES):
                if entry.tokens[choice] == token and entry.shares[choice]:
                    least, share = choice, share + entry.shares[choice]
                    break
                least = choice if entry.shares[choice] < entry.shares[least] else least
            if share > entry.shares[least]:
                entry.tokens[least], entry.shares[least] = token, share


@inline
def _top_choices(scratch: Any, vocab_size: int, row: Any, tokens: Any, shares: Any) -> int:
    count, total = kernels.weigh_best(
        scratch, vocab_size, row, CHOICES, _SHARPNESS / np.log(2), _SHARE_BITS
    )
    for index in range(count):
        tokens[index], shares[index] = (
            kernels.token_of(scratch[0, index]),
            scratch[1, index] / total,
        )
    return count


@kernel
def top_choices(scratch: Any, vocab_size: int, row: Any, tokens: Any, shares: Any) -> int:
    return _top_choices(scratch, vocab_size, row, tokens, shares)


@kernel
def fill(trees: Any, table: Any, text: Any, choices: Any, shares: Any) -> int:
    """The stored table, from a text and the model's top choices after each of its tokens."""
    tree = trees[0]
    for at in range(len(text)):
        _hash_contexts(tree, 0, text, at + 1)
        for index in range(CHOICES):
            tree.found[index], tree.shares[index] = choices[at, index], shares[at, index]
        _add(table, tree, 0, STORED, CHOICES)
    return 0


@inline
def _luck(tree: Record, position: int, token: int) -> float:
    """What sampling in effect adds to a token's logit."""
    wait = kernels.wait(kernels.stream_key(tree.seed, position), token)
    return -tree.temperature * kernels.log(wait)


@inline
def _race(tree: Record, count: int, position: int) -> None:
    """Add that to the `found` tokens' shares, which then serve this position alone."""
    total = 0.0
    for index in range(count):
        tree.shares[index] *= kernels.exp(_SHARPNESS * _luck(tree, position, tree.found[index]))
        total += tree.shares[index]
    for index in range(count):
        tree.shares[index] /= total


@kernel
def learn(
    trees: Any, table: Any, scratch: Any, vocab_size: int, bits: Any, row: int, source: int
) -> int:
    """From the logits of each node of the last tree, whose root is at `row`."""
    tree = trees[0]
    for node in range(tree.size):
        count = _top_choices(scratch, vocab_size, bits[row + node], tree.found, tree.shares)
        if source == DRAFT and tree.temperature:
            _race(tree, count, trees[1].length + tree.depths[node])
        _add(table, tree, node, source, count)
    return 0


@inline
def _candidate(tree: Record, count: int, token: int, weights: Any, position: int) -> int:
    """Its place among the `count` that were found, or else the next place, made ready."""
    for index in range(1, count):
        if tree.found[index] == token:
            return index
    tree.found[count], tree.shares[count] = token, 0
    if tree.temperature:
        tree.shares[count] = weights[-1, 0] * _luck(tree, position, token)
    return count


@kernel
def _score(
    tree: Record, node: int, own_table: Any, stored: Any, weights: Any, position: int
) -> int:
    """Fill `found` with candidates and `shares` with their scores. The first is any other token."""
    count, tree.shares[0] = 1, weights[-1, 1] * tree.temperature + weights[-1, 2] * tree.copying
    trust = kernels.log((tree.matches + _PRIOR_MATCHES) / (_PRIOR_MATCHES * (tree.breaks + 1)))
    tree.shares[0] += weights[-1, 3] * trust + weights[-1, 4]
    for look_up in range(_COUNT):
        table = stored if _SOURCES[look_up] == STORED else own_table
        place, key = _find(table, tree, node, look_up)
        entry, own = table[place], weights[look_up]
        if _SOURCES[look_up] == DRAFT:
            tree.is_drafted[node] = entry.key == key
        if entry.key != key:
            continue
        tree.shares[0] += own[4]
        weight = own[0] + own[1] * (1 - 1 / entry.count) + own[2] * tree.copying + own[3] * trust
        for choice in range(CHOICES):
            if entry.shares[choice] > _LEAST_SHARE * entry.count:
                index = _candidate(tree, count, entry.tokens[choice], weights, position)
                tree.shares[index] += weight * np.sqrt(entry.shares[choice] / entry.count)
                count = max(count, index + 1)
    return count


@kernel
def scores_after(trees: Any, table: Any, stored: Any, text: Any, length: int, weights: Any) -> int:
    """What `grow` would weigh after so much of a text, for tuning."""
    _hash_contexts(trees[0], 0, text, length)
    return _score(trees[0], 0, table, stored, weights, length)


@inline
def _branch(
    tree: Record, node: int, table: Any, stored: Any, stops: Any, weights: Any, position: int
) -> None:
    """Find a node's likeliest children, and the chance that the text comes to each."""
    count, total = _score(tree, node, table, stored, weights, position), 0.0
    for index in range(count):
        tree.shares[index] = kernels.exp(tree.shares[index])
        total += tree.shares[index]
        for stop in stops:  # Nothing comes after it, so it needs no row.
            tree.shares[index] *= tree.found[index] != stop
    tree.shares[0] = 0
    for child in range(BRANCHES):
        best = 0
        for index in range(count):
            best = index if tree.shares[index] > tree.shares[best] else best
        tree.child_tokens[node, child] = tree.found[best]
        tree.child_chances[node, child] = tree.chances[node] * tree.shares[best] / total
        tree.shares[best] = 0
    tree.next_child[node] = 0


@kernel
def _grow(
    tree: Record,
    table: Any,
    stored: Any,
    stops: Any,
    weights: Any,
    text: Any,
    prices: Any,
    limit: int,
    chain: int,
) -> float:
    """Add the likeliest guess while that pays, the first `chain` in one line. Returns the rate."""
    length, rows, sharers = tree.length, tree.rows, tree.sharers
    tree.size, tree.chances[0], tree.depths[0], expected = 1, 1, 0, 1.0
    for node in range(limit + 1):
        _hash_contexts(tree, node, text, length)
        _branch(tree, node, table, stored, stops, weights, length + tree.depths[node])
        parent, chance = 0, 0.0
        for other in range(min(node, chain), node + 1):
            child = tree.next_child[other]
            if child < BRANCHES and tree.child_chances[other, child] > chance:
                parent, chance = other, tree.child_chances[other, child]
        if node == limit or not chance:
            break
        # The first guess pays for leaving the plain pass, which only later ones may make up for.
        price, more = prices[rows + sharers * node], prices[rows + sharers * (node + 1)]
        is_first = node == 0 and limit > 1 and chance * 4 > prices[rows + 2 * sharers] / more - 1
        if not is_first and chance * price <= expected * (more - price):
            break
        tree.tokens[node + 1] = tree.child_tokens[parent, tree.next_child[parent]]
        tree.parents[node + 1], tree.chances[node + 1] = parent, chance
        tree.depths[node + 1] = tree.depths[parent] + 1
        tree.next_child[parent] += 1
        tree.size += 1
        expected += chance
    return expected / prices[rows + sharers * (tree.size - 1)]


@inline
def _lay_out(grown: Record, tree: Record) -> None:
    """The likeliest line comes first, since its guesses then lie in their own slots."""
    places, placed, tip = grown.next_child, 1, 0
    for node in range(grown.size):
        places[node] = -1 if node else 0
    for node in range(1, grown.size):
        if grown.parents[node] == tip:
            places[node], placed, tip = placed, placed + 1, node
    tree.size, tree.undrafted = grown.size, 0
    for node in range(grown.size):
        if places[node] < 0:
            places[node], placed = placed, placed + 1
        place = places[node]
        tree.tokens[place], tree.parents[place] = grown.tokens[node], places[grown.parents[node]]
        tree.depths[place] = grown.depths[node]
        tree.undrafted += 0 if grown.is_drafted[node] else grown.chances[node]
        for index in range(len(ORDERS)):
            tree.hashes[place, index] = grown.hashes[node, index]


@inline
def _recall(table: Any, tree: Record, look_up: int, token: int) -> tuple[bool, bool]:
    """Whether the root's context is known, and whether that token has followed it."""
    place, key = _find(table, tree, 0, look_up)
    entry, has_followed = table[place], False
    for choice in range(CHOICES):
        has_followed |= entry.tokens[choice] == token and entry.shares[choice] > 0
    return entry.key == key, entry.key == key and has_followed


@kernel
def grow(
    trees: Any,
    table: Any,
    stored: Any,
    stops: Any,
    weights: Any,
    text: Any,
    prices: Any,
    limit: int,
) -> int:
    """Leave the tree with the best rate in `trees[0]`, and return its size. `trees[1]` is spare."""
    tree, grown, length = trees[0], trees[1], trees[1].length
    for at in range(grown.noted, length):
        _hash_contexts(grown, 0, text, at)
        grown.found[0], grown.shares[0] = text[at], 1
        if at >= grown.answer_at:
            grown.copying += (_recall(table, grown, _SHORT_MATCH, text[at])[1] - grown.copying) / 16
            is_known, is_right = _recall(table, grown, _LONG_MATCH, text[at])
            grown.matches += is_known
            grown.breaks += is_known and not is_right
        _add(table, grown, 0, TEXT, 1)
    grown.noted = length

    # Only the last group of slots may branch: stay within the next, or cross it in one line.
    room, tree.rate = GROUP - length % GROUP, 0
    for attempt in range(1 + (room < limit)):
        most = limit if attempt else min(limit, room)
        rate = _grow(grown, table, stored, stops, weights, text, prices, most, attempt * room)
        if rate > tree.rate:
            tree.rate = rate
            _lay_out(grown, tree)
    if tree.rate * prices[grown.rows] <= 1:
        tree.size, tree.rate = 1, 1 / prices[grown.rows]
    return tree.size
