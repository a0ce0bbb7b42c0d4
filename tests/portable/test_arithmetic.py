"""Symbolic sizes simplify without changing their value, and MLIR's integers wrap as they should."""

import operator
import random

import pytest
from shunter.compile import CompileError, expression
from shunter.compile.portable import arithmetic, mlir, scalars
from shunter.compile.portable.arithmetic import dimension, number

RANGES = {"a": (1, 40), "b": (1, 2**31 - 1), "c": (7, 9)}
DIMENSIONS = {name: dimension(name, *bounds) for name, bounds in RANGES.items()}
# On Numbers, and on plain integers.
OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (arithmetic.maximum, max),
    (arithmetic.minimum, min),
    (arithmetic.at_least, operator.ge),
    (arithmetic.equal, operator.eq),
    (
        lambda x, y: arithmetic.select(arithmetic.at_least(x, y), x - y, y * 2),
        lambda x, y: x - y if x >= y else y * 2,
    ),
]


def points(rng):
    return [
        {
            name: rng.choice([low, low + 1, high, rng.randint(low, high)])
            for name, (low, high) in RANGES.items()
        }
        for _ in range(12)
    ]


def tree(rng, at, depth):
    """A Number, and its value at each point."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*RANGES, *RANGES, -8, -1, 0, 1, 2, 3, 4, 16, 64])
        return DIMENSIONS.get(leaf) or number(leaf), [point.get(leaf, leaf) for point in at]
    (x, xs), (y, ys) = tree(rng, at, depth - 1), tree(rng, at, rng.randrange(depth))
    symbolic, plain = rng.choice(OPERATIONS)
    if plain in (operator.floordiv, operator.mod) and y.low <= 0 <= y.high:
        return x, xs
    return symbolic(x, y), list(map(int, map(plain, xs, ys)))


@pytest.mark.parametrize("seed", range(4))
def test_an_expression_keeps_its_value_and_stays_within_its_bounds(seed):
    rng = random.Random(seed)
    for _ in range(400):
        at = points(rng)
        symbolic, values = tree(rng, at, 4)
        assert [int(expression.evaluate(str(symbolic), point)) for point in at] == values, symbolic
        assert symbolic.low <= min(values) and max(values) <= symbolic.high, symbolic


def test_sizes_that_cancel_are_seen_to():
    a, b = DIMENSIONS["a"], DIMENSIONS["b"]
    assert a * b * 12 // (b * 4) == a * 3
    assert (a * 64 + 63) // 64 == a
    assert (a * 8 % 4).value == 0


def test_an_expression_beyond_the_formats_limit_is_refused():
    size = DIMENSIONS["b"]
    with pytest.raises(CompileError, match="over 4096 characters"):
        for step in range(2, 40):
            size = arithmetic.maximum(size // 3 + DIMENSIONS["a"] * step, size % 1000)


def signed(value, width):
    return (value + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)


def truncated(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


# Each takes both operands as signed, and then as unsigned.
INTEGER_OPERATIONS = {
    "arith.addi": lambda x, y, *_: x + y,
    "arith.muli": lambda x, y, *_: x * y,
    "arith.divsi": lambda x, y, *_: truncated(x, y),
    "arith.remsi": lambda x, y, *_: x - truncated(x, y) * y,
    "arith.ceildivsi": lambda x, y, *_: -(-x // y),
    "arith.divui": lambda _, __, x, y: x // y,
    "arith.remui": lambda _, __, x, y: x % y,
    "arith.maxui": lambda _, __, x, y: max(x, y),
    "arith.minui": lambda _, __, x, y: min(x, y),
    "arith.andi": lambda x, y, *_: x & y,
    "arith.ori": lambda x, y, *_: x | y,
    "arith.xori": lambda x, y, *_: x ^ y,
    "arith.shli": lambda x, y, *_: x << y % 8,
    "arith.shrsi": lambda x, y, *_: x >> y % 8,
    "arith.shrui": lambda _, y, x, __: x >> y % 8,
    "arith.cmpi slt,": lambda x, y, *_: x < y,
    "arith.cmpi sge,": lambda x, y, *_: x >= y,
    "arith.cmpi ule,": lambda _, __, x, y: x <= y,
    "arith.cmpi ugt,": lambda _, __, x, y: x > y,
}


@pytest.mark.parametrize("name", INTEGER_OPERATIONS)
def test_an_operation_on_a_dimension_agrees_with_eight_bit_hardware(name):
    module = mlir.parse(
        f"func.func @f(%x: i8, %y: i8) {{ %z = {name} %x, %y : i8 return }}".encode()
    )
    op = next(op for op in mlir.within(module) if op.name.startswith("arith."))
    for y in (-128, -16, -1, 1, 2, 7, 12):
        result = scalars.evaluate(op, [dimension("n", 0, 255) - 128, number(y)], pytest.fail)
        for x in (-128, -127, -17, -16, -1, 0, 1, 6, 7, 12, 127):
            expected = signed(INTEGER_OPERATIONS[name](x, y, x % 256, y % 256), 8)
            assert expression.evaluate(str(result), {"n": x + 128}) == expected, (x, y)
