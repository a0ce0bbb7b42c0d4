"""For each kind of device: what to tell IREE, and how its output becomes the module's code."""

import dataclasses
import platform
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import CompileError
from ..manifest import Data, Message
from . import cpu_library
from .refusal import RefusalError

NAMES = ("cpu", "vulkan", "cuda")
CPU_LEVELS = {
    "x86_64": ("x86-64-v3", "x86-64", "x86-64-v2", "x86-64-v4"),
    "aarch64": ("aarch64",),
}

# Any desktop card. With no subgroup operations, the kernels are right at every subgroup size. Each
# declares only the types that it uses, so a device that lacks one refuses just those modules.
_VULKAN_DEVICE = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    '{iree_codegen.target_info = #iree_gpu.target<arch = "generic", '
    'features = "spirv:v1.3,cap:Shader", wgp = <compute = fp64|fp32|fp16|int64|int32|int16|int8, '
    "storage = b64|b32|b16|b8, subgroup = none, subgroup_size_choices = [32], "
    "max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024, "
    "max_workgroup_memory_bytes = 32768, max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
)
# The newest that IREE knows. Its PTX runs on every later card.
_CUDA_ARCHITECTURE = "sm_80"
_OP_ENTRY_POINT, _OP_CAPABILITY, _OP_VARIABLE, _OP_DECORATE = 15, 17, 59, 71
_BINDING, _PUSH_CONSTANT, _GROUP_NON_UNIFORM = 33, 9, 61


@dataclasses.dataclass(frozen=True)
class Export:
    """A kernel, as IREE declares it."""

    # For each binding.
    written: list[bool]
    constants: int
    block: list[int]
    local_bytes: int


@dataclasses.dataclass(frozen=True)
class Kernel:
    code: Message
    # It takes only this many of IREE's bindings and constants, from the first.
    bindings: int
    constants: int


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    # Sets of flags to try in turn, since IREE's faster paths fail on some models.
    attempts: list[list[str]]
    # These have IREE write the kernels' code into the current folder.
    outputs: list[str]

    def kernels(
        self, files: Mapping[str, bytes], exports: Mapping[str, Export]
    ) -> dict[str, Kernel]:
        read = {"cpu": _cpu_kernels, "vulkan": _vulkan_kernels, "cuda": _cuda_kernels}[self.name]
        return dict(read(self.architecture, files, exports)) if exports else {}


def check_names(names: Sequence[str]) -> list[str]:
    if isinstance(names, str) or not names:
        raise CompileError(f"targets is {names!r}; expected a list like {list(NAMES)}")
    for name in names:
        if name not in NAMES:
            raise CompileError(f"there is no target {name!r}; there are {', '.join(NAMES)}")
    return list(dict.fromkeys(names))


def choose(names: Sequence[str], cpu: str | None) -> list[Target]:
    dump = ["--iree-hal-dump-executable-binaries-to=."]
    others = {
        "vulkan": Target(
            "vulkan", "vulkan1.2", [[f"--iree-hal-target-device={_VULKAN_DEVICE}"]], dump
        ),
        "cuda": Target(
            "cuda",
            _CUDA_ARCHITECTURE,
            [["--iree-hal-target-device=cuda", f"--iree-cuda-target={_CUDA_ARCHITECTURE}"]],
            dump,
        ),
    }
    return [_cpu_target(cpu) if name == "cpu" else others[name] for name in check_names(names)]


def _cpu_target(level: str | None) -> Target:
    levels = CPU_LEVELS.get(platform.machine(), ())
    if level not in (*levels, None) or not levels:
        raise CompileError(f"this machine cannot compile for the CPU {level!r}, only for {levels}")
    level = level or levels[0]
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={'generic' if level == 'aarch64' else level}",
        # A worker's threads have the usual stacks, of 8 MiB.
        "--iree-llvmcpu-stack-allocation-limit=1048576",
    ]
    outputs = [
        "--iree-llvmcpu-link-embedded=false",
        "--iree-llvmcpu-link-static",
        f"--iree-llvmcpu-static-library-output-path={cpu_library.OBJECT}",
    ]
    products = [*flags, "--iree-global-opt-use-im2col-for-convs"]
    tiled = [*products, "--iree-opt-experimental-early-data-tiling"]
    return Target("cpu", level, [tiled, products, flags], outputs)


def _cpu_kernels(
    level: str, files: Mapping[str, bytes], exports: Mapping[str, Export]
) -> Iterator[tuple[str, Kernel]]:
    needs = {name: (len(export.written), export.local_bytes) for name, export in exports.items()}
    library, symbols = cpu_library.link(files[cpu_library.OBJECT], needs)
    code = {"format": "elf", "architecture": level, "data": Data(library)}
    for name, export in exports.items():
        yield name, Kernel(code | {"symbol": symbols[name]}, len(export.written), export.constants)


def _vulkan_kernels(
    architecture: str, files: Mapping[str, bytes], exports: Mapping[str, Export]
) -> Iterator[tuple[str, Kernel]]:
    for content in (files[name] for name in files if Path(name).suffix == ".spv"):
        words = struct.unpack(f"<{len(content) // 4}I", content)
        names, bindings, has_constants = [], 0, False
        at = 5
        while at < len(words):
            operation, length = words[at] & 0xFFFF, words[at] >> 16
            if operation == _OP_ENTRY_POINT:
                names.append(content[4 * (at + 3) :].partition(b"\0")[0].decode())
            elif operation == _OP_DECORATE and words[at + 2] == _BINDING:
                bindings = max(bindings, words[at + 3] + 1)
            elif operation == _OP_VARIABLE and words[at + 3] == _PUSH_CONSTANT:
                has_constants = True
            elif operation == _OP_CAPABILITY and 0 <= words[at + 1] - _GROUP_NON_UNIFORM < 8:
                raise RefusalError("", "its kernel would be right at only one subgroup size")
            at += length
        code = {"format": "spirv", "architecture": architecture, "data": Data(content)}
        for name in names:
            constants = exports[name].constants if has_constants else 0
            yield name, Kernel(code | {"symbol": name}, bindings, constants)


def _cuda_kernels(
    architecture: str, files: Mapping[str, bytes], exports: Mapping[str, Export]
) -> Iterator[tuple[str, Kernel]]:
    for content in (files[name] for name in files if Path(name).suffix == ".ptx"):
        code = {"format": "ptx", "architecture": architecture, "data": Data(content)}
        found = dict(re.findall(r"\.entry\s+([\w$]+)\(([^)]*)\)", content.decode()))
        for name, export in exports.items():
            if (symbol := re.sub(r"\W", "_", name)) not in found:
                continue
            buffers = len(export.written)
            widths = re.findall(r"\.param \.[a-z](\d+)", found[symbol])
            if widths != ["64"] * buffers + ["32"] * export.constants:
                raise RefusalError("", f"the parameters of the kernel {name} are not as declared")
            launch = {"symbol": symbol, "block": export.block, "shared_bytes": export.local_bytes}
            yield name, Kernel(code | launch, buffers, export.constants)
