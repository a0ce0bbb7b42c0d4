"""Sizes and guards keep their meaning on the way from SymPy to the module format."""

import itertools
import random

import pytest
import sympy
from shunter.compile import CompileError, expression
from shunter.compile.guards import Condition, find_uncovered
from torch.utils._sympy import functions

A, B = sympy.symbols("a b", integer=True, positive=True)
NAMES = {A: "a", B: "b"}


def random_size(generator, depth):
    if depth == 0:
        return generator.choice([A, B, sympy.Integer(generator.randint(1, 9))])
    x, y = (random_size(generator, depth - 1) for _ in range(2))
    divisor = generator.choice([A, B + 1, sympy.Integer(3)])
    return generator.choice(
        [
            lambda: x + y,
            lambda: x - y,
            lambda: x * y,
            lambda: -(x // -4),
            lambda: sympy.ceiling(x / divisor),
            lambda: functions.FloorDiv(x, divisor),
            lambda: functions.PythonMod(x, divisor),
            lambda: functions.Max(x, y),
            lambda: functions.Min(x, y),
        ]
    )()


@pytest.mark.parametrize("seed", range(20))
def test_written_size_has_sympys_value(seed):
    size = random_size(random.Random(seed), 3)
    text = expression.write(size, NAMES)
    for a, b in itertools.product((1, 2, 7, 32), repeat=2):
        assert expression.evaluate(text, {"a": a, "b": b}) == size.subs({A: a, B: b}), text


def test_size_that_is_not_integer_arithmetic_is_refused():
    with pytest.raises(CompileError, match="not integer arithmetic"):
        expression.write(sympy.sqrt(A), NAMES)


def test_one_uncovered_point_is_found_in_a_large_range():
    ranges = {"a": (1, 2**30), "b": (1, 4)}
    conditions = [Condition([sympy.Ne(A, 123456789)], NAMES), Condition([B > 1], NAMES)]
    assert find_uncovered(conditions, ranges) == {"a": 123456789, "b": 1}
    assert find_uncovered([*conditions, Condition([A > 1000], NAMES)], ranges) is None
