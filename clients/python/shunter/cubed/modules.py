"""Makes a module of each kernel, for one kind of device, and keeps it in the compilers' cache."""

import functools
import tempfile
from pathlib import Path

from shunter.compile import manifest
from shunter.compile.manifest import Data, Message
from shunter.compile.portable import cache

from . import statements, toolchains
from .graph import TYPES, Node
from .schedule import ALIGNMENT, Kernel

_THREADS = 256
_CPU_TILE = 32768
_MOST_GROUPS = 32768


def build(kernel: Kernel, target: str, architecture: str) -> tuple[bytes, bool]:
    """The module, and whether it had to be compiled."""
    inputs = {f"x{node.detail}": node for node in kernel if node.op == "input"}
    root, source, grid = kernel[-1], "", [0]
    if root.op != "gemm":
        source, grid = _source(kernel, inputs, target)
    *given, result = (
        _tensor(kernel, node, name=name, alignment=ALIGNMENT)
        for name, node in (inputs | {"y": root}).items()
    )
    entry_point = {"name": "forward", "inputs": given, "outputs": [result]}
    compiled = False

    def make() -> cache.Files:
        nonlocal compiled
        compiled = True
        contents = manifest.Contents(entry_point)
        if root.op == "gemm":
            views = zip(("a", "b", "out"), ("x0", "x1", "y"), kernel, strict=True)
            command = {
                "gemm": {role: _tensor(kernel, node, buffer=name) for role, name, node in views}
            }
        else:
            name = contents.add_kernel("chunk", [_code(source, target, architecture)])
            arguments = [*({"read": {"buffer": x}} for x in inputs), {"write": {"buffer": "y"}}]
            launch: Message = {"kernel": name, "grid": list(map(str, grid)), "arguments": arguments}
            command = {"dispatch": launch}
        contents.entry_point["programs"] = [{"targets": [target], "commands": [command]}]
        with tempfile.TemporaryDirectory(prefix="shunter-compile-") as folder:
            manifest.pack(contents, "shunter.cubed", Path(folder) / "chunk.shunt")
            return {"module": (Path(folder) / "chunk.shunt").read_bytes()}

    described = repr([entry_point, root.op, target, architecture])
    parts = described, source, _text("modules.py"), _text("toolchains.py")
    return cache.fetch(make, *(part.encode() for part in parts))["module"], compiled


def _tensor(kernel: Kernel, node: Node, **more: object) -> Message:
    shape = node.shape if kernel[-1].op == "gemm" else [node.size]
    return {"type": TYPES[node.dtype], "shape": list(map(str, shape)), **more}


@functools.cache
def _text(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


def _code(source: str, target: str, architecture: str) -> Message:
    if target == "vulkan":
        return {
            "format": "spirv",
            "architecture": "vulkan1.2",
            "data": Data(toolchains.glsl(source)),
        }
    code: Message = {"architecture": architecture, "symbol": "chunk"}
    if target == "cpu":
        return code | {"format": "elf", "data": Data(toolchains.c(source, architecture))}
    binary = toolchains.cuda(source, architecture)
    return code | {"format": "cubin", "data": Data(binary), "block": [_THREADS]}


def _source(kernel: Kernel, inputs: dict[str, Node], target: str) -> tuple[str, list[int]]:
    """Also returns the grid."""
    root, body = kernel[-1], statements.write(kernel, target)
    size = root.size
    types = {
        name: statements.in_memory(node.dtype) for name, node in (inputs | {"y": root}).items()
    }
    pointers = ", ".join(f"{kind}* __restrict__ {name}" for name, kind in types.items())
    groups = -(-size // _THREADS)
    if target == "cpu":
        tile = _CPU_TILE // root.detail.span if root.op == "reduce" else _CPU_TILE
        given = ", ".join(f"call->arguments[{i}].buffer.data" for i in range(len(types)))
        grid = [-(-size // tile)]
        lines = [
            _text("prelude.h"),
            f"static void tile({pointers}, index_t start, index_t stop) {{",
            "for (index_t i = start; i < stop; ++i) {",
            *body,
            "}}",
            "SHUNTER_KERNEL(chunk) {",
            f"const index_t start = (index_t)call->workgroup[0] * {tile};",
            f"tile({given}, start, within(start + {tile}, {size}));",
            "return 0;",
        ]
    elif target == "cuda":
        grid = [groups]
        lines = [
            _text("prelude.h"),
            f'extern "C" __global__ void __launch_bounds__({_THREADS}) chunk({pointers}) {{',
            f"const index_t i = blockIdx.x * {_THREADS} + threadIdx.x;",
            f"if (i >= {size}) return;",
            *body,
        ]
    else:
        rows = -(-groups // _MOST_GROUPS)
        grid = [-(-groups // rows), rows]
        lines = [
            _text("prelude.glsl"),
            _text("wide.glsl") if any(node.op in ("exp", "log") for node in kernel) else "",
            f"layout(local_size_x = {_THREADS}) in;",
            *(
                f"layout(binding = {i}) {'writeonly' if name == 'y' else 'readonly'} "
                f"buffer B{i} {{ {kind} {name}[]; }};"
                for i, (name, kind) in enumerate(types.items())
            ),
            "void main() {",
            f"int i = int(gl_WorkGroupID.y * {grid[0] * _THREADS} + gl_GlobalInvocationID.x);",
            f"if (i >= {size}) return;",
            *body,
        ]
    return "\n".join([*lines, "}\n"]), grid
