"""Kernels as a user would describe them for `shunter compile FILE.py:NAME`."""

import triton
import triton.language as tl
from shunter.compile import Input, Output, TritonKernel


@triton.jit
def scaled_sum(x, y, out, total, scale, n, block: tl.constexpr = 256):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < n
    result = scale * tl.load(x + offsets, inside, 0) + tl.load(y + offsets, inside, 0)
    tl.store(out + offsets, result, inside)
    tl.atomic_add(total, tl.sum(result))


@triton.jit
def product(a, b, out, rows, size: tl.constexpr):
    """Uses tensor descriptors, which need scratch, and more than 48 KiB of shared memory."""
    row = tl.program_id(0) * size
    left = tl.make_tensor_descriptor(a, [rows, size], [size, 1], [size, size])
    right = tl.make_tensor_descriptor(b, [size, size], [size, 1], [size, size])
    result = tl.make_tensor_descriptor(out, [rows, size], [size, 1], [size, size])
    result.store([row, 0], tl.dot(left.load([row, 0]), right.load([0, 0])).to(tl.float16))


SCALED_SUM = TritonKernel(
    function=scaled_sum,
    dimensions={"n": (0, 2**24)},
    arguments={
        "x": Input("f32", ["n"]),
        "y": Input("f32", ["n"]),
        "out": Output("f32", ["n"]),
        "total": Output("f32", [], zeroed=True),
        "scale": 2.5,
        "n": "n",
    },
    grid=["cdiv(n, 256)"],
)

PRODUCT = TritonKernel(
    function=product,
    dimensions={"rows": (1, 4096)},
    arguments={
        "a": Input("f16", ["rows", 128]),
        "b": Input("f16", [128, 128]),
        "out": Output("f16", ["rows", 128]),
        "rows": "rows",
        "size": 128,
    },
    grid=["cdiv(rows, 128)"],
    options={"num_warps": 8},
)
