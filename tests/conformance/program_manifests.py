"""A module with hooks and tile chains, and what its random chains should give."""

import random

import numpy as np

from tests.conformance import manifests as m

SEEDS = range(8)
# Not a multiple of a workgroup's 256, nor of the 64 by which a random stage may shift.
ELEMENTS = 5000


def _argument(access, buffer, tiled=True, skip=0):
    tile = 'tile: "1024"' * tiled
    return f'{access} {{ buffer: "{buffer}" offset: "{4 * skip}" }} {tile}'


def _stage(factor, source, target):
    """target = factor * source + 1."""
    arguments = _argument("read", source), "null: true", _argument("write", target)
    return m.dispatch("axpy", ["cdiv(n, 256)"], *arguments, 'i64: "n"', f"f32: {factor}")


class RandomChain:
    """Stages that read their own tile, a neighbour's, or the far end of what came before."""

    def __init__(self, seed):
        chance = random.Random(seed)
        self._steps, texts, written = [], [], ["x"]
        for last in [False] * 9 + [True]:
            source = chance.choice(written[-2:])
            target = "y" if last else chance.choice([name for name in "pqrst" if name != source])
            kind = chance.choice(["own"] * 4 + ["reverse"] + ["shift"] * (target in written))
            texts.append(self._text(kind, source, target))
            self._steps.append((kind, source, target))
            written.append(target)
        program = m.program(m.scratch("pqrst"), *texts)
        self.text = m.entry(
            f"random_{seed}", m.dimensions("n"), m.takes("x"), m.gives("y"), program
        )

    @staticmethod
    def _text(kind, source, target):
        if kind == "own":
            return _stage(-2, source, target)
        into, grid = _argument("write", target), ["cdiv(n, 256)"]
        if kind == "reverse":
            whole = _argument("read", source, tiled=False)
            return m.dispatch("reverse", grid, whole, into, 'i64: "n"', 'i32: "4"')
        ahead = _argument("read", source, skip=64)
        return m.dispatch("axpy", grid, ahead, "null: true", into, 'i64: "n - 64"', "f32: 1")

    def __call__(self, x):
        state = {"x": x}
        for kind, source, target in self._steps:
            if kind == "shift":
                state[target] = np.concatenate([state[source][64:] + 1, state[target][-64:]])
            else:
                state[target] = state[source][::-1] if kind == "reverse" else 1 - 2 * state[source]
        return state["y"]


def _view(role, buffer):
    return f'{role} {{ buffer: "{buffer}" type: F32 shape: "n" }}'


def _simple(name, *parts):
    return m.entry(name, m.dimensions("n"), m.takes("x"), m.gives("y"), m.program(*parts))


PROGRAMS = "\n".join(
    [
        'name: "programs"',
        m.kernel("axpy", 256),
        m.kernel("reverse", 256),
        m.kernel("decrement", 1),
        # y = 3 * middle(2 * x + 1) + 1
        _simple(
            "hooked",
            m.scratch("p"),
            _stage(2, "x", "p"),
            f'commands {{ hook {{ name: "middle" {_view("read", "x")} {_view("write", "p")} }} }}',
            _stage(3, "p", "y"),
        ),
        _simple("chain", m.scratch("pqr"), *map(_stage, [2, -1, 3, 1], "xpqr", "pqry")),
        m.entry(
            "decrement",
            m.takes("x", "I32", []),
            m.gives("y", "I32", []),
            m.program(
                'commands { copy { from { buffer: "x" } to { buffer: "y" } } }',
                m.dispatch("decrement", [1], m.write("y")),
            ),
        ),
        *(RandomChain(seed).text for seed in SEEDS),
    ]
)
