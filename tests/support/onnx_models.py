"""Small ONNX models, written in ONNX's text syntax."""

import onnx
import onnx.parser


def parse(graph: str) -> onnx.ModelProto:
    """`graph` is "(inputs) => (outputs) <initializers> { nodes }"."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {graph}')


def identity(element: str = "float", shape: str = "[n]") -> onnx.ModelProto:
    return parse(f"({element}{shape} x) => ({element}{shape} y) {{ y = Identity(x) }}")


def adds(amount: float, shape: str = "[n]") -> onnx.ModelProto:
    """The amount shows which of several models has answered."""
    return parse(f"""
        (float{shape} x) => (float{shape} y) <float amount = {{{amount:f}}}>
        {{ y = Add(x, amount) }}""")


def add_sub() -> onnx.ModelProto:
    return parse("""
        (float[n, 4] a, float[n, 4] b) => (float[n, 4] sum, float[n, 4] difference)
        { sum = Add(a, b)  difference = Sub(a, b) }""")


def nonzero() -> onnx.ModelProto:
    """Its output's shape depends on the input's values."""
    return parse("(float[n] x) => (int64[1, found] y) { y = NonZero(x) }")


def exclaims() -> onnx.ModelProto:
    return parse(
        '(string[n] x) => (string[n] y) <string mark = {"!"}> { y = StringConcat(x, mark) }'
    )


def negates_pairs() -> onnx.ModelProto:
    """Fails as it runs, on any device, if the length is odd."""
    return parse("""
        (float[n] x) => (float[n] y) <int64[2] two = {2, -1}, int64[1] one = {-1}>
        { pairs = Reshape(x, two)  negated = Neg(pairs)  y = Reshape(negated, one) }""")


def looks_up() -> onnx.ModelProto:
    """Gives 10 times an index below 4, and fails as it runs on any other."""
    return parse("""
        (int64[n, 1] x) => (float[n, 1] y) <float[4] table = {0, 10, 20, 30}>
        { y = Gather(table, x) }""")
