"""The PyTorch operator behind shunter.compile.hook. Importing this defines it."""

from typing import Any

import torch


def _copy(tensor: Any, _name: str) -> Any:
    return tensor.clone(memory_format=torch.contiguous_format)


_LIBRARY = torch.library.Library("shunter", "FRAGMENT")
_LIBRARY.define("hook(Tensor tensor, str name) -> Tensor")
_LIBRARY.impl("hook", _copy, "CompositeExplicitAutograd")
hook = torch.ops.shunter.hook.default
