"""A kernel with one output, as `shunter.cubed.map_blocks` takes."""

import triton
import triton.language as tl
from shunter.compile import Input, Output, TritonKernel


@triton.jit
def scale(x, out, factor, n):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + offsets, factor * tl.load(x + offsets, offsets < n), offsets < n)


SCALE = TritonKernel(
    function=scale,
    dimensions={"n": (1, 2**24)},
    arguments={"x": Input("f32", ["n"]), "out": Output("f32", ["n"]), "factor": 2.5, "n": "n"},
    grid=["cdiv(n, 256)"],
)
