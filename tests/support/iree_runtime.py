"""IREE's own compiler and runtime, with nothing of Shunter's: the oracle for ONNX's node tests."""

import io
import subprocess
import tempfile
from pathlib import Path

import iree._runtime_libs
import numpy as np
import onnx
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from iree.compiler.tools.binaries import find_tool

from tests.support.onnx_cases import to_array

SECONDS = 120
# A miscompiled size could take all of the machine's memory.
MOST_BYTES = 4 << 30
# As in IREE's own ONNX suite.
LEAST_OPSET = 17
_RUNNER = Path(iree._runtime_libs.__path__[0]) / "iree-run-module"
_TARGETS = {
    "cpu": (
        "local-sync",
        "--iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu "
        "--iree-llvmcpu-target-cpu=host",
    ),
    "vulkan": ("vulkan", "--iree-hal-target-device=vulkan --iree-vulkan-target=llvmpipe"),
}


def import_onnx(model):
    opsets = [each.version for each in model.opset_import if not each.domain]
    if opsets and opsets[0] < LEAST_OPSET:
        model = onnx.version_converter.convert_version(model, LEAST_OPSET)
    about = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
    module = about.create_module(ir.Context())
    onnx_importer.NodeImporter.define_function(about.main_graph, module.operation).import_all()
    content = io.BytesIO()
    module.operation.write_bytecode(content)
    return content.getvalue()


def _describe(array):
    kind = {"b": "i", "u": "i", "i": "i", "f": "f"}.get(array.dtype.kind, "bf")
    bits = 1 if array.dtype == bool else 8 * array.itemsize
    return "".join(f"{size}x" for size in array.shape) + f"{kind}{bits}"


def run_case(case, target, inputs):
    """Outputs by name. They come as bare bytes, and take the types and shapes that are expected."""
    device, flags = _TARGETS[target]
    graph = case.model.graph
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*command, **options):
            subprocess.run(
                command, cwd=folder, capture_output=True, check=True, timeout=SECONDS, **options
            )

        flags = [*flags.split(), "--iree-input-demote-f64-to-f32=false", "-o", "model.vmfb"]
        run(find_tool("iree-compile"), "-", *flags, input=import_onnx(case.model))
        arguments = ["--module=model.vmfb", f"--device={device}", f"--function={graph.name}"]
        for index, array in enumerate(inputs.values()):
            (folder / f"in{index}.bin").write_bytes(array.tobytes())
            arguments.append(f"--input={_describe(array)}=@in{index}.bin")
        arguments += [f"--output=@out{index}.bin" for index in range(len(graph.output))]
        run("prlimit", f"--as={MOST_BYTES}", _RUNNER, *arguments)
        expected = map(to_array, case.data_sets[0][1])
        return {
            value.name: np.fromfile(folder / f"out{index}.bin", like.dtype).reshape(like.shape)
            for index, (value, like) in enumerate(zip(graph.output, expected, strict=True))
        }
