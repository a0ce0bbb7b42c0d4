"""A user's own kernel, as the function of a `map_blocks`."""

import copy
import sys
import tempfile
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import cubed

import shunter
import shunter.compile

from .errors import ComputeError, UnsuitedError
from .graph import Node

# PyTorch's compilers have global settings.
_COMPILING = threading.Lock()


def map_blocks(
    kernel: Any,
    *arrays: Any,
    dtype: Any,
    chunks: Any = None,
    drop_axis: int | Sequence[int] | None = None,
    new_axis: int | Sequence[int] | None = None,
) -> Any:
    """As `cubed.map_blocks`, with a kernel that takes a block of each array and has one output.

    `kernel` is a `shunter.compile.TritonKernel`, a `torch.nn.Module`, which is copied as it is now,
    or a `shunter.Model`, which must stay loaded. Only a ShunterExecutor can compute the result.
    """
    if not arrays:
        raise TypeError("map_blocks needs at least one array")
    return cubed.map_blocks(
        UserKernel(kernel, len(arrays)),
        *arrays,
        dtype=dtype,
        chunks=chunks,
        drop_axis=drop_axis,
        new_axis=new_axis,
        # Its neighbours can then fall back to Python without it. The chunks between stay resident.
        fusable_with_predecessors=False,
        fusable_with_successors=False,
    )


class UserKernel:
    """Graphs know it by its `id`, so that their cache does not keep its weights."""

    def __init__(self, kernel: Any, inputs: int) -> None:
        self.id = uuid.uuid4()
        self._modules: dict[object, bytes] = {}
        self._loaded: tuple[str, str] | None = None
        self._kernel = None
        torch = sys.modules.get("torch")
        if isinstance(kernel, shunter.Model):
            check_signature(kernel.signature, inputs)
            self._loaded = kernel.info.id, kernel.signature.name
        elif isinstance(kernel, shunter.compile.TritonKernel):
            self._kernel = kernel
        elif torch is not None and isinstance(kernel, torch.nn.Module):
            self._kernel = copy.deepcopy(kernel)
        else:
            raise TypeError(
                f"the kernel is a {type(kernel).__name__}; expected a TritonKernel, a "
                "torch.nn.Module or a shunter.Model (cubed.map_blocks takes a function)"
            )

    def __call__(self, *blocks: object) -> NoReturn:
        raise ComputeError("only a ShunterExecutor can run shunter.cubed.map_blocks")

    def find(self, daemon: shunter.Daemon, target: str) -> shunter.Model | None:
        """None unless it was given as a loaded module."""
        if self._loaded is None:
            return None
        model = daemon.model(self._loaded[0]).using(entry=self._loaded[1])
        if target not in model.info.targets:
            raise UnsuitedError(f"{model.info.label} has no code for it")
        return model

    def build(self, inputs: Sequence[Node], device: shunter.Device) -> tuple[bytes, bool]:
        """The module, and whether it had to be compiled."""
        is_triton = isinstance(self._kernel, shunter.compile.TritonKernel)
        if is_triton and device.target != "cuda":
            raise UnsuitedError("a Triton kernel needs CUDA")
        key = device.target, device.architecture, () if is_triton else tuple(inputs)
        with _COMPILING, tempfile.TemporaryDirectory(prefix="shunter-compile-") as folder:
            if key in self._modules:
                return self._modules[key], False
            path = Path(folder) / "kernel.shunt"
            options: dict[str, Any] = {"progress": False}
            if device.target == "cuda":
                options["architectures"] = [device.architecture]
            if isinstance(self._kernel, shunter.compile.TritonKernel):
                shunter.compile.from_triton(self._kernel, path, **options)
            else:
                import torch

                examples = tuple(
                    torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name)) for x in inputs
                )
                shunter.compile.from_torch(
                    self._kernel, examples, path, targets=[device.target], **options
                )
            self._modules[key] = path.read_bytes()
            return self._modules[key], True


def check_signature(signature: shunter.Signature, inputs: int) -> None:
    if (len(signature.inputs), len(signature.outputs)) != (inputs, 1):
        raise TypeError(
            f"the kernel has {len(signature.inputs)} inputs and {len(signature.outputs)} outputs; "
            f"expected {inputs} and 1"
        )
    if signature.outputs[0].state or signature.outputs[0].length:
        raise TypeError("the kernel's output is a state, or has a length; expected a whole block")
