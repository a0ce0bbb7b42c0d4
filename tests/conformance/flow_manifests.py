"""A module of programs that read values, branch and loop, and what the random ones should give."""

import itertools
import random

import numpy as np

from tests.conformance import manifests as m

INTEGERS = ("BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32")
SEEDS = range(6)
# Of a random program's `x`, and of its `counts`, each of which is under 4.
ELEMENTS, COUNTS = 8, 6


def _element(buffer, type_name="I32", offset=0):
    return f'{{ buffer: "{buffer}" type: {type_name} offset: "{offset}" }}'


def _read(name, *element):
    return f'commands {{ read {{ name: "{name}" from {_element(*element)} }} }}'


def _copy(source, target, size="", start=0):
    ends = f'from {{ buffer: "{source}" offset: "{start}" size: "{size}" }}'
    return f'commands {{ copy {{ {ends} to {{ buffer: "{target}" size: "{size}" }} }} }}'


def _block(field, commands):
    return " ".join(field + each.removeprefix("commands") for each in commands)


def _if(condition, then, otherwise=()):
    branches = f"{_block('then', then)} {_block('else', otherwise)}"
    return f"commands {{ if {{ condition {condition} {branches} }} }}"


def _while(counter, cap, body, scratch=""):
    body = [*body, m.dispatch("decrement", [1], m.write(counter))]
    loop = f'condition {_element(counter)} cap: "{cap}" {scratch} {_block("body", body)}'
    return f'commands {{ label: "countdown" while {{ {loop} }} }}'


def _counter(name):
    return f'scratch {{ name: "{name}" size: "4" }}'


def _with_value(name, type_name, *parts, shape=()):
    tensors = m.takes("x"), m.takes("value", type_name, shape), m.gives("y")
    return m.entry(name, m.dimensions("n"), *tensors, m.program(*parts))


def _repeat(name, cap):
    """y = x + value."""
    loop = _while("left", cap, [m.axpy(1, "y", None, "t"), _copy("t", "y")], m.scratch("t"))
    return _with_value(name, "I32", _counter("left"), _copy("value", "left"), _copy("x", "y"), loop)


def _show(type_name):
    """Fills `y` with zeros but for its first bytes, whose count depends on the whole value."""
    return _with_value(
        f"show_{type_name}",
        type_name,
        _read("v", "value", type_name),
        'commands { fill { to { buffer: "y" } } }',
        _copy("x", "y", "(\\tv % 251 +\\nv / 65536 % 7) % 251"),
    )


class RandomProgram:
    """Each part is commands, and a function that does the same to a dictionary of arrays."""

    def __init__(self, seed):
        self._random, self._numbers, self._counters = random.Random(seed), itertools.count(), []
        starts = [self._assign("x", name) for name in "ypq"]
        texts, self._run = self._join([*starts, *self._parts("ypq", 0, 7), self._assign("p", "q")])
        texts += [m.axpy(1, "q", "y", "p"), _copy("p", "y")]
        tensors = m.takes("x"), m.takes("counts", "I32", [COUNTS]), m.gives("y")
        program = m.program(m.scratch("pq"), *map(_counter, self._counters), *texts)
        self.text = m.entry(f"random_{seed}", m.dimensions("n"), *tensors, program)

    def __call__(self, x, counts):
        state = {"x": x, "counts": counts}
        self._run(state)
        return state["y"] + state["q"]

    @staticmethod
    def _join(parts):
        return [text for texts, _ in parts for text in texts], lambda s: [f(s) for _, f in parts]

    def _parts(self, buffers, depth, count):
        kinds = [self._step, self._slice] + [self._branch, self._loop] * (depth < 3)
        return [self._random.choice(kinds)(buffers, depth) for _ in range(count)]

    def _inner(self, buffers, depth):
        return self._parts(buffers, depth + 1, self._random.randrange(4))

    def _assign(self, source, target):
        factor = self._random.choice([1, -1])
        text = m.axpy(factor, source, None, target)
        return [text], lambda s: s.update({target: factor * s[source] + 1})

    def _step(self, buffers, _):
        return self._assign(*self._random.sample(buffers, 2))

    def _slice(self, buffers, _):
        (source, target), at = self._random.sample(buffers, 2), self._random.randrange(COUNTS)
        name = f"v{next(self._numbers)}"

        def run(state):
            count = state["counts"][at]
            state[target] = np.concatenate([state[source][1 : count + 1], state[target][count:]])

        return [_read(name, "counts", "I32", 4 * at), _copy(source, target, f"4 * {name}", 4)], run

    def _branch(self, buffers, depth):
        at = self._random.randrange(COUNTS)
        (then, yes), (otherwise, no) = (self._join(self._inner(buffers, depth)) for _ in range(2))
        text = _if(_element("counts", "I32", 4 * at), then, otherwise)
        return [text], lambda state: (yes if state["counts"][at] else no)(state)

    def _loop(self, buffers, depth):
        at, own = self._random.randrange(COUNTS), "tuv"[depth]
        self._counters.append(counter := f"c{next(self._numbers)}")
        first = self._assign(self._random.choice(buffers), own)
        last = self._assign(own, self._random.choice(buffers))
        body, run = self._join([first, *self._inner(buffers + own, depth), last])
        texts = [_copy("counts", counter, 4, 4 * at), _while(counter, 3, body, m.scratch(own))]
        return texts, lambda state: [run(state) for _ in range(state["counts"][at])]


FLOW = "\n".join(
    [
        'name: "flow"',
        m.kernel("axpy", 256),
        m.kernel("decrement", 1),
        m.kernel("coordinates", 1),
        # Its counts are value - [1, 0, 0], which a kernel has made.
        m.entry(
            "counted",
            m.takes("value", "I32", [3]),
            m.gives("y", "U32", [30, 3]),
            m.program(
                'scratch { name: "counts" size: "16" }',
                'commands { fill { to { buffer: "y" } byte: 255 } }',
                'commands { copy { from { buffer: "value" } to { buffer: "counts" size: "12" } } }',
                m.dispatch("decrement", [1], m.write("counts")),
                'commands { dispatch { kernel: "coordinates" grid: ["5", "3", "2"]',
                'counts { buffer: "counts" type: I32 shape: "3" }',
                f"arguments {{ {m.write('y')} }} }} }}",
            ),
        ),
        _repeat("repeat", "2 * n"),
        _repeat("endless", 2**62),
        *map(_show, INTEGERS),
        # The first value says where the second is, which says how much of x passes through scratch.
        _with_value(
            "indirect",
            "I32",
            'scratch { name: "s" size: "4 * count" }',
            _read("at", "value"),
            _read("count", "value", "I32", "4 * at"),
            'commands { require { holds: "count >= 0" message: "the count is negative" } }',
            m.axpy(0, "x", None, "y"),
            _copy("x", "s", "4 * count"),
            _if(_element("value"), [_copy("s", "y", "4 * count")]),
            shape=[3],
        ),
        *(RandomProgram(seed).text for seed in SEEDS),
    ]
)
