"""What a generated kernel does before its own work, on devices that can launch it early."""

import triton
import triton.language as tl

# The most that one block asks for, so that a small grid is not held up by a large weight.
PREFETCH_BYTES_PER_BLOCK = 2**16
_PIECE = tl.constexpr(2**13)
_PREFETCH = tl.constexpr("""{
    .reg .pred first;
    mov.u32 $0, %tid.x;
    setp.eq.u32 first, $0, 0;
    @first cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


@triton.jit  # type: ignore[untyped-decorator]
def prefetch(weight: tl.tensor, size: tl.tensor) -> None:
    """Starts to bring a later command's weight into the L2 cache. `size` is a multiple of 16."""
    for start in range(tl.program_id(0) * _PIECE, size, tl.num_programs(0) * _PIECE):
        piece = [weight + start, tl.minimum(size - start, _PIECE)]
        tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", piece, tl.int32, False, 1)


@triton.jit  # type: ignore[untyped-decorator]
def take_turn() -> None:
    """Waits for the kernel's predecessors, and only then lets its successors start.

    So no successor ever runs beside anything earlier than this kernel.
    """
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
