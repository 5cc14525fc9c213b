from hypothesis import given
from hypothesis import strategies as st

from twinmac.compiler.expression import POSITION, TOKENS, Run, Runs, clamp, evaluate, units


def window(position, tokens):
    start = clamp(position - 99, 0) // 64 * 64
    return [start, units(position + tokens - start, 32), 5 - 3 * (tokens + 1) * (position - 2)]


@given(st.integers(0, 5000), st.integers(1, 128))
def test_an_expression_is_what_its_formula_gives_for_integers(position, tokens):
    expressions = window(POSITION, TOKENS)
    terms = evaluate([each.term for each in expressions], Run(tokens, position))
    found = [term + each.constant for term, each in zip(terms, expressions, strict=True)]
    assert found == window(position, tokens)


def test_extremes_are_those_of_the_runs_and_no_wider():
    runs, expressions = Runs(range(3, 9), 20, 300), window(POSITION, TOKENS)
    every = [window(at, n) for at in range(400) for n in range(20) if Run(n, at) in runs]
    assert len(every) == sum(300 - n - 19 for n in range(3, 9))
    least, greatest = runs.extremes([each.term for each in expressions])
    for index, values in enumerate(zip(*every, strict=True)):
        constant = expressions[index].constant
        assert (least[index] + constant, greatest[index] + constant) == (min(values), max(values))
