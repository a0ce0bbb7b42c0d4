"""Portable modules against IREE's own runtime on the same kernels, and Vulkan's gemm."""

import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import iree.runtime
import numpy as np
import onnxruntime
import shunter
import torch
from iree.compiler.tools.binaries import find_tool
from shunter.compile import from_onnx
from shunter.compile.portable import lowering, onnx_source, targets

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bench.rig import compare, print_row
from tests.support import minilm, resnet18, vulkan
from tests.support.daemon import Daemon
from tests.support.modules import pack

TURNS = 9
TURN_SECONDS = 1.0
TOKENS = 128
SIDE = 4096
SHAPE = f'type: F16 shape: ["{SIDE}", "{SIDE}"]'
GEMM = f"""name: "gemm" entry_points {{ name: "forward"
  inputs {{ name: "a" {SHAPE} }}
  inputs {{ name: "b" {SHAPE} }}
  outputs {{ name: "out" {SHAPE} }}
  programs {{ targets: "vulkan" commands {{ gemm {{
    {" ".join(f'{n} {{ buffer: "{n}" {SHAPE} }}' for n in ("a", "b", "out"))}
  }} }} }} }}"""


def models(directory):
    """Each one's name, file and inputs, and its dimensions, which are fixed at those inputs'."""
    model, images = resnet18.load()
    source = resnet18.export_onnx(model, images, directory / "resnet18.onnx")
    yield "ResNet-18", source, {"x": images.numpy()[:1]}, {"batch": (1, 1)}
    tokens = {name: array[:1, :TOKENS] for name, array in minilm.encode().items()}
    sizes = {"batch_size": (1, 1), "sequence_length": (TOKENS, TOKENS)}
    yield "MiniLM", minilm.download(), tokens, sizes


# Each side gives a function that makes one call, and one that reads the output of that function.
def in_shunter(client, device, path, inputs, like):
    model, queue = client.load(path, device=device), client.queue(device)
    tensors = [client.upload(device, array) for array in inputs]
    output = client.zeros(device, like.shape, like.dtype)
    return lambda: queue.call(model, tensors, [output]).wait(), lambda _: output.numpy()


def in_iree(source, sizes, target, inputs, directory):
    """The kernels come from the same code and flags. The host program is IREE's default one."""
    (chosen,) = targets.choose([target], None)
    lowered = lowering.Lowering(onnx_source.read(source, sizes, None, None, None))
    flags = chosen.attempts[0]
    code = lowered.kernels_for(chosen, flags, directory)
    command = [find_tool("iree-compile"), "-", "--compile-from=executable-targets", *flags]
    program = subprocess.check_output(command, input=code)
    driver = iree.runtime.get_driver("local-task" if target == "cpu" else "vulkan")
    # Its Vulkan driver fails behind the cache of allocations.
    device = driver.create_default_device(["caching"] if target == "cpu" else None)
    config = iree.runtime.Config(device=device)
    context = iree.runtime.SystemContext(config=config)
    module = iree.runtime.VmModule.copy_buffer(context.instance, program)
    context.add_vm_module(module)
    arrays = [iree.runtime.asdevicearray(config.device, array) for array in inputs]
    function = context.modules[module.name]["main"]
    return lambda: function(*arrays), lambda result: result.to_host()


def measure(expected, tolerance, *sides):
    """Each side's median time for a call, in ms."""
    times = [[] for _ in sides]
    for _ in range(TURNS):
        for (call, read), own in zip(sides, times, strict=True):
            # The last side's threads may still be spinning.
            time.sleep(0.2)
            call()
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                result = call()
                own.append(1000 * (time.perf_counter() - start))
            np.testing.assert_allclose(read(result), expected, tolerance, tolerance)
    return list(map(statistics.median, times))


def measure_model(client, devices, directory, name, source, inputs, sizes):
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    in_onnx_runtime = functools.partial(session.run, None, inputs), lambda outputs: outputs[0]
    (expected,) = session.run(None, inputs)
    path = from_onnx(source, directory / f"{name}.shunt", targets=list(devices), dimensions=sizes)
    for target, device in devices.items():
        ours, theirs, *beside = measure(
            expected,
            1e-3,
            in_shunter(client, device, path, inputs.values(), expected),
            in_iree(source, sizes, target, inputs.values(), directory),
            *[in_onnx_runtime] * (target == "cpu"),
        )
        ratio = compare(f"{name} on {device}, against IREE's runtime", ours, theirs, "1.05", "ms")
        yield f"{target}_time_vs_iree", ratio
        for other in beside:
            yield (
                "cpu_time_vs_onnx_runtime",
                compare("  against ONNX Runtime", ours, other, unit="ms"),
            )


def measure_gemm(client, device, directory):
    """Its rate, as a share of cuBLASLt's."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    a, b = torch.randn(2, SIDE, SIDE, device="cuda").div(8).half()
    expected = (a.double() @ b.double()).half().cpu().numpy()
    inputs = [each.cpu().numpy() for each in (a, b)]
    ours = in_shunter(client, device, pack(directory, GEMM), inputs, expected)
    theirs = lambda: (a @ b, torch.cuda.synchronize()), lambda result: result[0].cpu().numpy()
    rates = [2 * SIDE**3 / ms / 1e9 for ms in measure(expected, 1e-2, ours, theirs)]
    return compare(f"f16 gemm at {SIDE}, against cuBLASLt", *rates, "0.50", "TFLOPS")


def main():
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        daemon = stack.enter_context(Daemon(directory / "daemon", ["--devices", "cpu,vulkan"]))
        client = stack.enter_context(shunter.connect(daemon.address))
        cards = [d for d in client.devices() if d.target == "vulkan" and not vulkan.is_software(d)]
        devices = {"cpu": "cpu:0"} | ({"vulkan": cards[0].name} if cards else {})
        print_row("", "Shunter", "baseline", "ratio", "target")
        # Each is the worse of the two models'.
        figures = {}
        for model in models(directory):
            for key, ratio in measure_model(client, devices, directory, *model):
                figures[key] = max(ratio, figures.get(key, 0))
        if not cards:
            print("Vulkan is left out: no device is hardware")
        elif not torch.cuda.is_available():
            print("gemm is left out: its baseline needs CUDA")
        else:
            figures["vulkan_gemm_vs_cublaslt"] = measure_gemm(client, cards[0].name, directory)
    print(json.dumps({key: round(value, 3) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
