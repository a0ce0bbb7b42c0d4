"""The Triton kernels that Inductor generates: their variants and their grids."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from typing import Any

from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import GridExpr

from . import early_launch
from .kernels import EARLY_LAUNCH_CAPABILITY, Kernel

_WARP_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Variant:
    """Block sizes, by the names of their parameters, and a number of warps."""

    blocks: Mapping[str, int]
    warps: int


class GeneratedKernel:
    """Make and use one within inductor.described_device."""

    def __init__(self, name: str, definition: str) -> None:
        self.name = name
        # The definition is a call that would compile the quoted source.
        self.source = definition.split("'''")[1]
        self._tuner = self._load(self.source)
        self._meta = self._tuner.triton_meta
        self.signature: dict[str, str] = self._meta["signature"]

    def _load(self, source: str) -> Any:
        return getattr(PyCodeCache.load(source), self.name)

    def is_constant(self, parameter: str) -> bool:
        return self.signature[parameter] == "constexpr" or parameter in self._meta["constants"]

    def variants(self) -> list[Variant]:
        """Inductor's choices, its favourite first, then others that are worth timing."""
        variants = [Variant(dict(c.kwargs), c.num_warps) for c in self._tuner.configs]
        hints = self._tuner.size_hints
        if list(variants[0].blocks) != ["XBLOCK"]:
            return variants
        row = hints.get("r0_", 1)
        # Shapes of work as (warps, elements per thread).
        for warps, elements in ((4, 1), (4, 8), (8, 16), (2, 16), (1, 32)):
            rows = warps * _WARP_SIZE * elements // row
            variant = Variant({"XBLOCK": rows}, warps)
            if 1 <= rows <= hints["x"] and variant not in variants:
                variants.append(variant)
        return variants

    def kernel(self, variant: Variant, capability: int, weights: Set[str]) -> Kernel:
        """`weights` names the pointers to what no command writes."""
        signature = {
            n: "constexpr" if self.is_constant(n) else t for n, t in self.signature.items()
        }
        hinted = [index for (index,), hints in self._meta["configs"][0].items() if hints]
        aligned = frozenset(list(signature)[index] for index in hinted)
        early = capability >= EARLY_LAUNCH_CAPABILITY
        function = self._tuner.fn
        if early:
            pointers = {name for name, kind in signature.items() if kind.startswith("*")}
            function = self._load(early_launch.rewrite(self.source, weights, pointers - weights)).fn
        options = {
            "num_warps": variant.warps,
            "num_stages": 1,
            # Keeps the checks on any index that indices.py has not confined.
            "debug": True,
            "sanitize_overflow": False,
            "enable_fp_fusion": self._meta.get("enable_fp_fusion", True),
            "launch_cooperative_grid": self._meta.get("launch_cooperative_grid", False),
            "launch_pdl": early,
        }
        constants = {**self._meta["constants"], **variant.blocks}
        return Kernel(function, signature, constants, aligned, options)

    def grid(self, variant: Variant, arguments: Mapping[str, Any]) -> Sequence[Any]:
        """`arguments` holds the kernel's sizes, as integers or SymPy expressions."""
        formula = GridExpr.from_meta(self._tuner.inductor_meta, dict(variant.blocks))
        return list(formula.eval_slow({**self._meta["constants"], **arguments}))
