"""Runs the CUDA backend's own tests, bare and under each of compute-sanitizer's tools."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gpu import needs_gpu

pytestmark = needs_gpu

CALLS = ["Gemm", "Convolution", "Attention"]
SANITIZER = shutil.which("compute-sanitizer")
needs_sanitizer = pytest.mark.skipif(
    SANITIZER is None, reason="compute-sanitizer, from the CUDA toolkit, is not on PATH"
)
# The backend finds limits by making calls that fail, and tests provoke others.
SANITIZE = [SANITIZER, "--error-exitcode=9", "--report-api-errors=no", "--print-limit=10"]
# NVIDIA's libraries run too, but are not instrumented.
OWN_KERNELS = "--kernel-name=regex=^(product_|attention_(tiled|general)|elementwise$|move_bytes)"


def run(*command, env=None):
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=1200)
    assert result.returncode == 0, (
        f"{result.stdout[:8000]}\n...\n{result.stdout[-2000:]}{result.stderr}"
    )
    return result.stdout


def run_suite(suite, *wrapper, env=None):
    program = Path(shutil.which("shunterd")).parents[1] / "tests/bin/gpu_test"
    output = run(*wrapper, program, f"--gtest_filter={suite}.*", env=env)
    assert "[       OK ]" in output
    return output


@pytest.mark.parametrize("suite", ["Device", "Flow", "Refusal", "FaultDeathTest", *CALLS])
def test_backend(suite):
    run_suite(suite)


@needs_sanitizer
@pytest.mark.parametrize(
    ("tool", "suite"),
    [("memcheck", "Device"), *itertools.product(["memcheck", "racecheck", "synccheck"], CALLS)],
)
def test_own_kernels_are_clean(tool, suite):
    # racecheck itself fails, with an internal error, on some kernels of cuBLASLt and cuDNN.
    env = os.environ | ({"SHUNTER_TEST_NO_LIBRARIES": "1"} if tool == "racecheck" else {})
    assert " SUMMARY: 0 " in run_suite(suite, *SANITIZE, f"--tool={tool}", OWN_KERNELS, env=env)


@needs_sanitizer
def test_a_whole_daemon_is_clean():
    """With the conformance suite's kernels, and the worker's handling of memory."""
    wrapper = " ".join([*SANITIZE, "--target-processes=all"])
    folder = Path(__file__).parents[1] / "conformance"
    files = [folder / f"test_{name}.py" for name in ("buffers", "entry_points", "ordering")]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda and ring", *files]
    assert " passed" in run(*command, env=os.environ | {"SHUNTER_TEST_WRAPPER": wrapper})
