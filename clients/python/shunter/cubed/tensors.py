"""Puts an array's chunks together as one PyTorch tensor."""

from typing import Any

import torch

import shunter

from .errors import ComputeError
from .graph import TYPES
from .residents import Residents
from .storage import Stored


class Gatherer:
    def __init__(self, stored: Stored) -> None:
        if stored.dtype not in TYPES and stored.dtype.kind not in "fc":
            raise ComputeError(f"a PyTorch tensor cannot hold {stored.dtype}")
        self.stored = stored
        self.result: Any = None

    def fill(self, device: shunter.Device, daemon: shunter.Daemon, residents: Residents) -> None:
        stored, place = self.stored, torch.device("cpu")
        if device.target == "cuda":
            # This process may number its GPUs differently.
            place = torch.device(
                "cuda", daemon.zeros(device.name, [1], "u1").__dlpack_device__()[1]
            )
        dtype = getattr(torch, stored.dtype.name)
        self.result = torch.empty(stored.array.shape, dtype=dtype, device=place)
        for block in stored.blocks():
            tensor = residents.find((stored.name, block, None))
            if tensor is not None and not tensor.buffer.device.startswith("vulkan"):
                part = torch.from_dlpack(tensor)
            else:
                part = torch.from_numpy(residents.read(stored.source(block, None)))
            self.result[stored.selection(block)] = part
            if device.target == "cuda":
                torch.cuda.current_stream(place).synchronize()
