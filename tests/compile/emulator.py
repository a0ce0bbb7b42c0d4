"""Runs what the compiler emits on the CPU, so that translation is tested without a GPU.

Library calls follow the module format's definitions, and kernels run in Triton's interpreter, which
has no bf16. Scratch starts as NaN, and a kernel that writes what it declared as read is an error.
"""

import contextlib
import math
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from shunter.compile import capture, expression, kernels, manifest
from torch.nn import functional
from triton.language.extra import libdevice
from triton.runtime import interpreter

DTYPES = {name: dtype for dtype, name in capture.TYPE_NAMES.items()}
_POINTERS = {"i1": "bool", "u1": "bool", "fp16": "f16", "fp32": "f32", "fp64": "f64"}
# The interpreter has no libdevice.
_MATHEMATICS = ("erf", "exp", "exp2", "isinf", "isnan", "rsqrt", "sqrt", "tanh")
_ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class Emulator:
    """Records the module that is compiled within `with`, and then can be called like it."""

    def __enter__(self):
        self._sources = {}
        self._patches = contextlib.ExitStack()
        write, add_dispatch = manifest.write, kernels.add_dispatch

        def record_contents(contents, *rest):
            self.contents = contents
            return write(contents, *rest)

        def record_source(contents, program, binaries, *rest):
            add_dispatch(contents, program, binaries, *rest)
            self._sources[program["commands"][-1]["dispatch"]["kernel"]] = binaries[0].src

        self._patches.enter_context(mock.patch.object(manifest, "write", record_contents))
        self._patches.enter_context(mock.patch.object(kernels, "add_dispatch", record_source))
        return self

    def __exit__(self, *_):
        self._patches.close()

    @property
    def programs(self):
        return self.contents.entry_point["programs"]

    def program(self, **sizes):
        return next(p for p in self.programs if expression.evaluate(p["when"] or "1", sizes))

    def commands(self, kind):
        """Those of one kind in the last program."""
        return [command[kind] for command in self.programs[-1]["commands"] if kind in command]

    def __call__(self, *inputs):
        entry_point = self.contents.entry_point
        given = list(zip(entry_point["inputs"], inputs, strict=True))
        self._sizes = {
            axis: size
            for parameter, tensor in given
            for axis, size in zip(parameter["shape"], tensor.shape, strict=True)
            if axis.isidentifier()
        }
        program = self.program(**self._sizes)
        self._buffers = {p["name"]: t.flatten().view(torch.uint8).clone() for p, t in given}
        for name, weight in self.contents.weights.items():
            self._buffers[name] = torch.tensor(np.frombuffer(weight["data"].content, np.uint8))
        for scratch in program["scratch"]:
            self._allocate(scratch["name"], self._number(scratch["size"]))
        outputs = []
        for output in entry_point["outputs"]:
            shape, dtype = self._numbers(output["shape"]), DTYPES[output["type"]]
            memory = self._allocate(output["name"], math.prod(shape) * dtype.itemsize)
            outputs.append(memory.view(dtype).view(shape))
        for command in program["commands"]:
            (kind,) = command.keys() - {"label"}
            getattr(self, f"_{kind}")(command[kind])
        return outputs

    def _allocate(self, name, size):
        self._buffers[name] = torch.full([size], 255, dtype=torch.uint8)
        return self._buffers[name]

    def _number(self, text):
        return int(expression.evaluate(text or "0", self._sizes))

    def _numbers(self, texts):
        return [self._number(text) for text in texts]

    def _range(self, message):
        rest = self._buffers[message["buffer"]][self._number(message.get("offset")) :]
        return rest[: self._number(message["size"])] if "size" in message else rest

    def _view(self, message):
        elements = self._range(message).view(DTYPES[message["type"]])
        return elements.as_strided(*(self._numbers(message[key]) for key in ("shape", "strides")))

    def _read(self, call, *roles):
        return [self._view(call[role]).double() if role in call else None for role in roles]

    def _finish(self, call, result):
        if "addend" in call:
            result = result + self._view(call["addend"])
        self._view(call["out"]).copy_(_ACTIVATIONS[call.get("activation", "identity")](result))

    def _copy(self, call):
        self._range(call["to"]).copy_(self._range(call["from"]))

    def _fill(self, call):
        self._range(call["to"]).zero_()

    def _hook(self, call):
        view = call["write"]
        shape, elements = self._numbers(view["shape"]), self._range(view).view(DTYPES[view["type"]])
        self.splice(call["name"], elements[: math.prod(shape)].view(shape))

    def splice(self, name, tensor):
        """A test may replace this, to change a hook's tensor in place."""

    def _gemm(self, call):
        a, b, bias = self._read(call, "a", "b", "bias")
        assert all(1 in self._numbers(call[role]["strides"][-2:]) for role in "ab")
        self._finish(call, a @ b + (0 if bias is None else bias))

    def _convolution(self, call):
        tensors = self._read(call, "input", "filter", "bias")
        convolve = {4: functional.conv2d, 5: functional.conv3d}[tensors[0].ndim]
        geometry = (call[key] for key in ("stride", "padding", "dilation", "groups"))
        self._finish(call, convolve(*tensors, *geometry))

    def _attention(self, call):
        tensors = self._read(call, "query", "key", "value", "bias")
        options = {"scale": call["scale"], "is_causal": call["causal"], "enable_gqa": True}
        self._finish(call, functional.scaled_dot_product_attention(*tensors, **options))

    def _dispatch(self, call):
        source = self._sources[call["kernel"]]
        given = iter(call["arguments"][:-2])
        values, read = [], []
        for index, kind in enumerate(source.signature.values()):
            if kind == "constexpr":
                values.append(source.constants[(index,)])
                continue
            ((access, item),) = next(given).items()
            if kind.startswith("*"):
                number, memory = self._number(item.get("offset")), self._range(item)
                values.append(memory.view(DTYPES[_POINTERS.get(kind[1:], kind[1:])]))
                read += [(item["buffer"], memory, memory.clone())] if access == "read" else []
            else:
                number = self._number(item) if isinstance(item, str) else item
                values.append(number)
            assert (index,) not in source.attrs or number % 16 == 0, "a hint is untrue"
        assert next(given, None) is None
        _interpret(source.fn, self._numbers(call["grid"]), values)
        written = {item["write"]["buffer"] for item in call["arguments"] if "write" in item}
        assert all(name in written or torch.equal(now, before) for name, now, before in read)


def _from_torch(name):
    def call(*tensors):
        result = getattr(torch, name)(*(torch.tensor(t.handle.data) for t in tensors)).numpy()
        element = tl.int1 if result.dtype == bool else tensors[0].dtype
        kind = tl.block_type(element, tensors[0].shape) if tensors[0].shape else element
        return tl.tensor(interpreter.TensorHandle(result, element), kind)

    return call


def _interpret(function, grid, values):
    def call_helper(helper, *args, **kwargs):
        return interpreter.InterpretedFunction(helper.fn).rewrite()(*args, **kwargs)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        # NumPy no longer turns an array of one element into an integer.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # The interpreter only takes over tl.core for a kernel that names it, but helpers use it.
    function.fn.__globals__["core"] = tl.core
    with (
        np.errstate(all="ignore"),
        mock.patch.object(triton.JITFunction, "__call__", call_helper),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
        mock.patch.multiple(
            tl.extra.cuda, gdc_wait=mock.DEFAULT, gdc_launch_dependents=mock.DEFAULT
        ),
        mock.patch.dict(vars(libdevice), {name: _from_torch(name) for name in _MATHEMATICS}),
    ):
        interpreter.InterpretedFunction(function.fn)[tuple(grid)](*values)
