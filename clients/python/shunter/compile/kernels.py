"""Compiles a Triton function to cubins and PTX, and lays out its launch."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .errors import CompileError
from .manifest import ALIGNMENT, Contents, Data, Message

# The compute capabilities that Triton supports.
CAPABILITIES = (80, 86, 87, 89, 90, 100, 103, 120, 121)
# With no GPU to ask. The PTX for 8.0 also runs on every later card.
DEFAULT_CAPABILITIES = (90, 80)
# Kernels can start before their predecessor ends from this capability on.
EARLY_LAUNCH_CAPABILITY = 90

_WARP_SIZE = 32


def parse_architectures(architectures: Sequence[str]) -> list[int]:
    known = {f"sm_{capability}": capability for capability in CAPABILITIES}
    if isinstance(architectures, str) or not architectures:
        raise CompileError(f"architectures is {architectures!r}; expected a list like ['sm_90']")
    for architecture in architectures:
        if architecture not in known:
            raise CompileError(f"unknown architecture {architecture!r}; known: {', '.join(known)}")
    return [known[architecture] for architecture in dict.fromkeys(architectures)]


def local_capability() -> int | None:
    """That of this machine's GPU, if it has one that PyTorch sees."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability()
    return int(10 * major + minor)


def choose_capabilities(architectures: Sequence[str] | None) -> list[int]:
    if architectures is not None:
        return parse_architectures(architectures)
    local = local_capability()
    return [local] if local in CAPABILITIES else list(DEFAULT_CAPABILITIES)


@contextmanager
def without_line_information() -> Iterator[None]:
    """Keeps the paths of this machine out of the code compiled within."""
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True
        yield


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A @triton.jit function with everything fixed but the architecture."""

    function: Any
    # Triton's type of each parameter, in order.
    signature: Mapping[str, str]
    constants: Mapping[str, Any]
    # The parameters that are promised to be multiples of ALIGNMENT.
    aligned: frozenset[str]
    # num_warps and the like.
    options: Mapping[str, Any]

    def compile(self, capability: int) -> Any:
        hints = {
            (index,): [["tt.divisibility", ALIGNMENT]]
            for index, name in enumerate(self.signature)
            if name in self.aligned
        }
        source = ASTSource(self.function, dict(self.signature), dict(self.constants), hints)
        options = dict(self.options)
        if capability < EARLY_LAUNCH_CAPABILITY:
            options.pop("launch_pdl", None)
        try:
            return triton.compile(source, GPUTarget("cuda", capability, _WARP_SIZE), options)
        except Exception as error:
            raise CompileError(
                f"Triton cannot compile {self.function.__name__} for sm_{capability}: {error}"
            ) from error


def add_dispatch(
    contents: Contents,
    program: Message,
    binaries: Sequence[Any],
    grid: Sequence[str],
    arguments: Sequence[Message],
) -> None:
    """Appends a launch of one kernel, compiled for each architecture, to `program`."""
    metadata = binaries[0].metadata
    grid = list(grid)
    if metadata.num_ctas > 1:
        grid[0] = f"({grid[0]}) * {metadata.num_ctas}"
    # Triton appends two pointers: scratch for the kernel, and for its profiler.
    scratch: Message = {"null": True}
    if size := max(binary.metadata.global_scratch_size for binary in binaries):
        name = f"triton.{len(program['commands'])}"
        blocks = " * ".join(f"({axis})" for axis in grid)
        program["scratch"].append({"name": name, "size": f"{blocks} * {size}"})
        scratch = {"write": {"buffer": name}}
    code = [form for binary in binaries for form in _forms(binary)]
    dispatch = {
        "kernel": contents.add_kernel(metadata.name, code),
        "grid": grid,
        "arguments": [*arguments, scratch, {"null": True}],
    }
    program["commands"].append({"label": metadata.name[:100], "dispatch": dispatch})


def _forms(binary: Any) -> Iterator[Message]:
    metadata = binary.metadata
    ptx = binary.asm["ptx"]
    # From 9.0 on, Triton targets the variant with a suffix, which no other card runs.
    architecture = re.findall(r"^\.target (sm_\w+)", ptx, re.MULTILINE)[0]
    for code_format, content in (("cubin", binary.asm["cubin"]), ("ptx", ptx.encode())):
        yield {
            "format": code_format,
            "architecture": architecture,
            "data": Data(content),
            "symbol": metadata.name,
            "block": [_WARP_SIZE * metadata.num_warps],
            "shared_bytes": metadata.shared,
            "cluster": [metadata.num_ctas] if metadata.num_ctas > 1 else [],
            "cooperative": bool(metadata.launch_cooperative_grid),
            "programmatic_launch": bool(metadata.launch_pdl),
        }
