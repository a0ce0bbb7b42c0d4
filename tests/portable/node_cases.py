"""Puts one of ONNX's node tests through Shunter's compiler, and through IREE alone."""

import dataclasses
import random
import re

import numpy as np
import shunter
from shunter.compile import CompileError, from_onnx

from tests.support import iree_runtime
from tests.support.onnx_cases import check, collect, to_array, why_untestable

PASSES, FIXED, REFUSED, WRONG = "pass", "pass with fixed inputs", "are refused", "are wrong"
# It misses the test's own tolerance, which may be 0, by no more than its type's rounding.
ROUNDED = "differ by rounding"
# Inputs no larger than this, after the first, are taken to be shapes, axes, bounds and the like.
MOST_FIXED_ELEMENTS = 16


@dataclasses.dataclass
class Verdict:
    outcome: str
    detail: str = ""


def sample(count=None):
    """That many of the cases that can be run at all, or all of them, in a seeded order."""
    cases = sorted((c for c in collect() if not why_untestable(c)), key=lambda case: case.name)
    random.Random(0).shuffle(cases)
    return cases[:count]


def iree_passes(case, target):
    try:
        check(case, lambda inputs: iree_runtime.run_case(case, target, inputs))
    except Exception:  # Its importer, compiler or runtime may fail, each in its own way.
        return False
    return True


def judge(case, client, device, folder):
    verdict = _attempt(case, client, device, folder, {})
    if verdict.outcome != REFUSED or "--constant" not in verdict.detail:
        return verdict
    given = zip(case.model.graph.input, map(to_array, case.data_sets[0][0]), strict=True)
    small = {value.name: array for value, array in given if array.size <= MOST_FIXED_ELEMENTS}
    data = case.model.graph.input[0].name
    for constants in ({name: array for name, array in small.items() if name != data}, small):
        verdict = _attempt(case, client, device, folder, constants)
        if verdict.outcome != REFUSED:
            break
    return Verdict(FIXED) if verdict.outcome == PASSES else verdict


def _is_near(case, run):
    """Within four units in the last place of 1, more than the test allows."""
    types = [to_array(each).dtype for each in case.data_sets[0][1]]
    step = min((np.finfo(each).eps for each in types if each.kind == "f"), default=0)
    try:
        check(dataclasses.replace(case, atol=case.atol + 4 * float(step)), run)
    except (AssertionError, shunter.Error):
        return False
    return True


def _attempt(case, client, device, folder, constants):
    graph, path = case.model.graph, folder / "case.shunt"
    inputs = [value.name for value in graph.input if value.name not in constants]
    options = {"targets": [device.partition(":")[0]], "constants": constants, "progress": False}
    try:
        model = client.load(from_onnx(case.model, path, **options), device=device)
    except CompileError as error:
        kinds = re.findall(r'op_type: "(\w+)"', str(graph))
        # Converting to a newer opset renames this one.
        named = any(kind.replace("Upsample", "Resize") in str(error) for kind in kinds)
        return Verdict(REFUSED if named and "ONNX Runtime" in str(error) else WRONG, str(error))
    except shunter.Error as error:
        return Verdict(REFUSED if error.code.name == "FAILED_PRECONDITION" else WRONG, str(error))

    def run(arrays):
        results = model.using(device=device)(*(arrays[name] for name in inputs))
        results = results.values() if isinstance(results, dict) else [results]
        return {value.name: array for value, array in zip(graph.output, results, strict=True)}

    try:
        check(case, run)
    except (AssertionError, shunter.Error) as error:
        # A module sees the values of its pads only in a call.
        if "Pad: its padding is negative" in str(error):
            return Verdict(REFUSED, str(error))
        return Verdict(
            ROUNDED if _is_near(case, run) else WRONG, " ".join(str(error).split())[:400]
        )
    finally:
        model.unload()
    return Verdict(PASSES)
