"""A GPU for the tests of what Triton's clients do with one.

Under `./dev test gpu` it is the first real one, and $SHUNTER_ONNXRUNTIME_GPU is the folder of
onnxruntime-gpu's library. Otherwise it is the libraries of tests/support/stand_in, which check
Shunter's side of each exchange and nothing of NVIDIA's or ONNX Runtime's.
"""

import base64
import ctypes
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

REAL = bool(os.environ.get("SHUNTER_REQUIRE_GPU"))

needs_real_card = pytest.mark.skipif(not REAL, reason="the stand-in for a GPU runs no kernels")
needs_stand_in = pytest.mark.skipif(REAL, reason="only the stand-in can pose as another release")


class Card:
    """`env` makes a daemon use it."""

    def __init__(self):
        if REAL:
            library = "libcuda.so.1"
            if "SHUNTER_ONNXRUNTIME_GPU" not in os.environ:
                pytest.fail("set SHUNTER_ONNXRUNTIME_GPU to onnxruntime-gpu's capi folder")
            self.env = {"SHUNTER_ONNXRUNTIME": os.environ["SHUNTER_ONNXRUNTIME_GPU"]}
        else:
            folder = Path(shutil.which("shunterd")).parents[1] / "tests" / "stand-in"
            library = folder / "libcuda.so.1"
            if not library.exists():
                pytest.skip("this build has no CUDA backend, for lack of CUDA's headers")
            (for_cpu,) = Path(os.environ["SHUNTER_ONNXRUNTIME"]).glob("libonnxruntime.so*")
            self.env = {
                "SHUNTER_CUDA_LIBRARY_PATH": str(folder),
                "SHUNTER_ONNXRUNTIME": str(folder),
                "STAND_IN_ONNXRUNTIME": str(for_cpu),
            }
        self._driver = ctypes.CDLL(str(library))
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, function, *arguments):
        assert getattr(self._driver, function)(*arguments) == 0, function


class CardMemory:
    """Zeros on the card, and the `handle` by which tritonclient registers them."""

    def __init__(self, card, size):
        self._card, self._address, self.size = card, ctypes.c_uint64(), size
        card.call("cuMemAlloc_v2", ctypes.byref(self._address), ctypes.c_size_t(size))
        self.write(np.zeros(size, np.uint8))
        handle = ctypes.create_string_buffer(64)
        card.call("cuIpcGetMemHandle", handle, self._address)
        self.handle = base64.b64encode(handle.raw)

    def write(self, array, offset=0):
        self._copy(self._address.value + offset, array.ctypes.data, array.nbytes)

    def read(self, like, offset=0):
        array = np.empty_like(like)
        self._copy(array.ctypes.data, self._address.value + offset, array.nbytes)
        return array

    def free(self):
        self._card.call("cuMemFree_v2", self._address)

    def _copy(self, *to_from_size):
        self._card.call("cuMemcpy", *map(ctypes.c_uint64, to_from_size))
        self._card.call("cuCtxSynchronize")
