"""The models of `./dev bench priority`. Each comes with an input, and the output to expect."""

import concurrent.futures
import dataclasses
import itertools
import multiprocessing
from pathlib import Path

import numpy as np

from tests.support.modules import pack

TOLERANCE = 1e-2


@dataclasses.dataclass
class Case:
    description: str
    path: Path
    given: np.ndarray
    expected: np.ndarray

    def check(self, output):
        error = np.linalg.norm(output - self.expected) / np.linalg.norm(self.expected)
        if not error < TOLERANCE:
            raise RuntimeError(f"{self.description}: the relative error is {error}")


def _perceptron(folder, rows, widths):
    random = np.random.default_rng(rows)
    values = given = random.standard_normal((rows, widths[0]), np.float32)
    names = ["x", *(f"hidden{layer}" for layer in range(1, len(widths) - 1)), "y"]
    files, weights, program = {}, "", ""

    def view(name, *shape):
        return f'{{ buffer: "{name}" type: F32 shape: {[str(size) for size in shape]} }}'

    for layer, (before, after) in enumerate(itertools.pairwise(widths)):
        matrix = random.standard_normal((before, after), np.float32) * (2 / before) ** 0.5
        values = np.maximum(values @ matrix, 0)
        files[f"{layer}.npy"] = matrix
        weights += f'weights {{ name: "matrix{layer}" data {{ file: "{layer}.npy" }} }}\n'
        if names[layer + 1] != "y":
            program += f'scratch {{ name: "{names[layer + 1]}" size: "{4 * rows * after}" }}\n'
        program += f"""commands {{ gemm {{
          a {view(names[layer], rows, before)} b {view(f"matrix{layer}", before, after)}
          out {view(names[layer + 1], rows, after)} activation: RELU }} }}\n"""
    manifest = f"""name: "perceptron" {weights} entry_points {{
      name: "forward"
      inputs {{ name: "x" type: F32 shape: ["{rows}", "{widths[0]}"] }}
      outputs {{ name: "y" type: F32 shape: ["{rows}", "{widths[-1]}"] }}
      programs {{ targets: "cpu" {program} }} }}"""
    description = f"{len(widths) - 1} dense layers up to {max(widths)} wide, on {rows} rows"
    return Case(description, pack(folder, manifest, files), given, values)


def for_cpu(folder):
    """The urgent model and the background's, which is about ten times the work."""
    return (
        _perceptron(folder / "urgent", 32, [512] * 9),
        _perceptron(folder / "background", 256, [256, 1024] * 5 + [256]),
    )


def _evaluate(name, batch):
    import torch

    from tests.bench.models_baseline import build, make_input

    given = make_input(name, batch)
    with torch.no_grad():
        expected = build(name).float()(given.float() if given.is_floating_point() else given)
    return given.numpy(), expected.numpy()


def for_cuda(folder):
    """Likewise. PyTorch stays in other processes, which have ended before anything is timed."""
    from tests.bench.models import compile_module

    batches = {"resnet50": 1, "bert_base": 32}
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(4, mp_context=context) as pool:
        paths = [pool.submit(compile_module, name, "unspecialized", folder) for name in batches]
        values = [pool.submit(_evaluate, *each) for each in batches.items()]
        return tuple(
            Case(f"{name} at batch {batch}", path.result(), *value.result())
            for (name, batch), path, value in zip(batches.items(), paths, values, strict=True)
        )
