"""The text of the modules that the suite runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.modules import DTYPES

FLOATS = ("F16", "BF16", "F32", "F64")

TABLE = np.arange(1000, dtype=np.float32) * 3
FILES = {
    **{name: Path(__file__).with_name(name).read_text() for name in ("kernels.c", "kernels.cu")},
    **{path.name: path.read_text() for path in Path(__file__).with_name("glsl").iterdir()},
    "table.npy": TABLE,
}

MAX_N = 1 << 22


def _strings(values: Sequence[object]) -> str:
    return "[" + ", ".join(f'"{value}"' for value in values) + "]"


def _parameter(kind: str, name: str, type_name: str, shape: Sequence[object]) -> str:
    return f'{kind} {{ name: "{name}" type: {type_name} shape: {_strings(shape)} }}'


def takes(name: str, type_name: str = "F32", shape: Sequence[object] = ("n",)) -> str:
    return _parameter("inputs", name, type_name, shape)


def gives(name: str, type_name: str = "F32", shape: Sequence[object] = ("n",)) -> str:
    return _parameter("outputs", name, type_name, shape)


def dimensions(names: str, most: int = MAX_N) -> str:
    return " ".join(f'dimensions {{ name: "{name}" min: 0 max: {most} }}' for name in names)


def program(*parts: str, targets: Sequence[str] = ("cpu", "cuda", "vulkan")) -> str:
    return f"programs {{ targets: {_strings(targets)} {' '.join(parts)} }}"


def entry(name: str, *parts: str) -> str:
    return f'entry_points {{ name: "{name}"\n' + "\n".join(parts) + "\n}"


def _read(buffer: str) -> str:
    return f'read {{ buffer: "{buffer}" }}'


def write(buffer: str) -> str:
    return f'write {{ buffer: "{buffer}" }}'


def dispatch(kernel: str, grid: Sequence[object], *arguments: str) -> str:
    listed = " ".join(f"arguments {{ {argument} }}" for argument in arguments)
    return f'commands {{ dispatch {{ kernel: "{kernel}" grid: {_strings(grid)} {listed} }} }}'


def axpy(a: float, x: str, y: str | None, out: str) -> str:
    addend = _read(y) if y else "null: true"
    arguments = _read(x), addend, write(out), 'i64: "n"', f"f32: {a}"
    return dispatch("axpy", ["cdiv(n, 256)"], *arguments)


def scratch(names: str) -> str:
    return " ".join(f'scratch {{ name: "{name}" size: "4 * n" }}' for name in names)


def kernel(name: str, block: int) -> str:
    return f"""kernels {{ name: "{name}"
      code {{ data {{ file: "kernels.c" }} }}
      code {{ data {{ file: "kernels.cu" }} block: {block} }}
      code {{ data {{ file: "{name}.comp" }} }} }}"""


def _reverse(name: str, type_name: str, axes: str) -> str:
    count = " * ".join(axes) or "1"
    arguments = _read("x"), write("y"), f'i64: "{count}"', f'i32: "{DTYPES[type_name].itemsize}"'
    return entry(
        name,
        dimensions(axes, most=1 << 40),
        takes("x", type_name, axes),
        gives("y", type_name, axes),
        program(dispatch("reverse", [f"cdiv({count}, 256)"], *arguments)),
    )


def _elementwise(name: str, *parts: str, inputs: str = "x", outputs: str = "y") -> str:
    return entry(name, dimensions("n"), *map(takes, inputs), *map(gives, outputs), *parts)


_SCALARS = 'i32: "-7"', 'i64: "-1099511627776"', "f32: 0.5", "f64: 0.1", "null: true"

GENERAL = "\n".join(
    [
        'name: "general"',
        'weights { name: "table" data { file: "table.npy" } }',
        *(kernel(name, 256) for name in ("reverse", "axpy")),
        *(kernel(name, 1) for name in ("scalars", "coordinates", "churn")),
        *(_reverse(f"reverse_{name}", name, "n") for name in DTYPES),
        _reverse("reverse_scalar", "F32", ""),
        _reverse("reverse_volume", "F32", "abc"),
        _elementwise("increment", program(axpy(1, "x", None, "y"))),
        _elementwise("double_and_increment", program(axpy(2, "x", None, "y"))),
        _elementwise(
            "sum_and_difference",
            program(axpy(1, "b", "a", "s"), axpy(-1, "b", "a", "d")),
            inputs="ab",
            outputs="sd",
        ),
        # Two branches that may overlap, then buffers that can take the places of dead ones.
        _elementwise(
            "diamond",
            program(
                scratch("pqrst"),
                axpy(2, "x", None, "p"),
                axpy(3, "x", None, "q"),
                axpy(5, "p", "q", "r"),
                axpy(-1, "r", None, "s"),
                axpy(2, "s", "x", "t"),
                axpy(1, "t", "q", "y"),
            ),
        ),
        _elementwise(
            "by_size",
            program('when: "n < 100"', axpy(2, "x", None, "y")),
            program(axpy(3, "x", None, "y")),
        ),
        entry(
            "add_table",
            dimensions("n", most=len(TABLE)),
            takes("x"),
            gives("y"),
            program(axpy(1, "x", "table", "y")),
        ),
        entry(
            "pad",
            dimensions("n"),
            takes("x", "U8"),
            gives("y", "U8", ["n + 5"]),
            program(
                'commands { fill { to { buffer: "y" } byte: 7 } }',
                'commands { copy { from { buffer: "x" }',
                'to { buffer: "y" offset: "3" size: "n" } } }',
            ),
        ),
        entry(
            "scalars",
            gives("y", "F64", [5]),
            program(dispatch("scalars", [1], write("y"), *_SCALARS)),
        ),
        entry(
            "coordinates",
            gives("y", "U32", [2, 3, 5, 3]),
            program(dispatch("coordinates", [5, 3, 2], write("y"))),
        ),
        entry(
            "churn",
            takes("steps", "U64", []),
            gives("y", "U64", []),
            program(dispatch("churn", [1], _read("steps"), write("y"))),
        ),
        # Its input lies outside the buffer when n is over 4.
        entry(
            "overreach",
            dimensions("n"),
            takes("x", "U8"),
            gives("y", "U8", [1]),
            program(
                'commands { label: "peek" copy { to { buffer: "y" }',
                'from { buffer: "x" offset: "select(n > 4, n, 0)" size: "1" } } }',
            ),
        ),
    ]
)

CPU_ONLY = "\n".join(
    [
        'name: "cpu_only" kernels { name: "report" code { data { file: "kernels.c" } } }',
        entry(
            "report",
            takes("code", "I32", []),
            gives("y", "I32", []),
            program(dispatch("report", [1], _read("code"), write("y")), targets=["cpu"]),
        ),
    ]
)


def _view(
    role: str,
    type_name: str,
    shape: Sequence[object],
    strides: Sequence[object] = (),
    buffer: str | None = None,
) -> str:
    return (
        f'{role} {{ buffer: "{buffer or role}" type: {type_name} '
        f"shape: {_strings(shape)} strides: {_strings(strides)} }}"
    )


@dataclass(frozen=True)
class Gemm:
    """`a`, `b` and `out` name the axes in memory; "g" is the batch. A `b` without it is shared."""

    a: str = "mk"
    b: str = "kn"
    out: str = "mn"
    bias: bool = False
    addend: bool = False
    in_place: bool = False
    alpha: float = 1
    activation: str = "IDENTITY"

    @property
    def inputs(self) -> dict[str, str]:
        optional = {"bias": self.bias and "n", "addend": self.addend and self.out}
        return {"a": self.a, "b": self.b} | {name: axes for name, axes in optional.items() if axes}

    def entry(self, name: str, type_name: str) -> str:
        def matrix(role: str, stored: str, wanted: str, buffer: str | None = None) -> str:
            axes = self.out[:-2] + wanted
            strides = [
                " * ".join(["1", *stored[stored.index(axis) + 1 :]]) if axis in stored else 0
                for axis in axes
            ]
            return _view(role, type_name, axes, strides, buffer)

        fields = [matrix("a", self.a, "mk"), matrix("b", self.b, "kn")]
        fields += [matrix("out", self.out, "mn"), f"alpha: {self.alpha}"]
        fields += [f"activation: {self.activation}"]
        if self.bias:
            fields.append(_view("bias", type_name, "n"))
        if self.addend:
            fields.append(matrix("addend", self.out, "mn", "out" if self.in_place else None))
        copy = 'commands { copy { from { buffer: "addend" } to { buffer: "out" } } }'
        return entry(
            name,
            dimensions(self.out + "k", most=512),
            *(takes(role, type_name, axes) for role, axes in self.inputs.items()),
            gives("out", type_name, self.out),
            program(copy * self.in_place, f"commands {{ gemm {{ {' '.join(fields)} }} }}"),
        )


GEMMS = {
    "plain": Gemm(),
    "a_transposed": Gemm(a="km"),
    "b_transposed": Gemm(b="nk"),
    "scaled": Gemm(a="km", b="nk", alpha=-0.5),
    "bias_relu": Gemm(bias=True, activation="RELU"),
    "bias_gelu": Gemm(b="nk", bias=True, activation="GELU"),
    "everything": Gemm(bias=True, addend=True, alpha=2, activation="GELU_TANH"),
    "in_place": Gemm(addend=True, in_place=True, alpha=0.25),
    "batched": Gemm(a="gmk", b="gnk", out="gmn", bias=True),
    "shared_b": Gemm(a="gmk", out="gmn", addend=True),
}

GEMM = 'name: "gemm"\n' + "\n".join(
    gemm.entry(f"{name}_{type_name}", type_name)
    for name, gemm in GEMMS.items()
    for type_name in FLOATS
)


def _library_module(kind: str, shapes: dict[str, list[object]], *fields: str) -> str:
    parameters = [
        (gives if role == "out" else takes)(role, "F16", shape) for role, shape in shapes.items()
    ]
    body = program(f"commands {{ {kind} {{ {' '.join(fields)} }} }}")
    return f'name: "library" {entry("forward", dimensions("n", most=64), *parameters, body)}'


def _channels_last(role: str, count: object, side: int, channels: int) -> str:
    strides = [side * side * channels, 1, side * channels, channels]
    return _view(role, "F16", [count, channels, side, side], strides)


CONVOLUTION = _library_module(
    "convolution",
    {"input": ["n", 8, 8, 16], "filter": [32, 3, 3, 16], "bias": [32], "out": ["n", 4, 4, 32]},
    _channels_last("input", "n", 8, 16),
    _channels_last("filter", 32, 3, 16),
    _channels_last("out", "n", 4, 32),
    _view("bias", "F16", [32]),
    "stride: [2, 2] padding: [1, 1] activation: RELU",
)

_HEADS: dict[str, list[object]] = {
    role: [2, 4, "n", 64] for role in ("query", "key", "value", "out")
}
ATTENTION = _library_module(
    "attention", _HEADS, *(_view(role, "F16", _HEADS[role]) for role in _HEADS), "causal: true"
)
