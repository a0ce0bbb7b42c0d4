"""backends/onnx/api.h against ONNX Runtime's own header, which its wheel leaves out."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = "onnxruntime-cpp=1.24.2=*cpu"
HEADER = "onnxruntime_c_api.h"

CHECKS = """
#include <type_traits>

#include "backends/onnx/api.h"
#include "base/onnx_type.h"
#include "onnxruntime_c_api.h"

using namespace shunter;
using namespace shunter::onnx;

template <typename T> struct Plain { using Type = T; };
template <typename T> requires std::is_enum_v<T> && (sizeof(T) == sizeof(int))
struct Plain<T> { using Type = int; };
template <typename T> requires std::is_enum_v<T>
struct Plain<T*> { using Type = Plain<T>::Type*; };
template <typename Result, typename... Parameters>
auto Simplify(Result (*)(Parameters...))
    -> typename Plain<Result>::Type (*)(typename Plain<Parameters>::Type...);

#define CHECK(place, name, ...)                                          \\
  static_assert(offsetof(OrtApi, name) == place * sizeof(void*), #name); \\
  static_assert(std::is_same_v<decltype(Simplify(OrtApi().name)), decltype(Api::name)>, #name);
SHUNTER_ONNX_FUNCTIONS(CHECK)

static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, get_table));
static_assert(offsetof(OrtApiBase, GetVersionString) == offsetof(ApiBase, get_release));
static_assert(kInvalidArgumentCode == ORT_INVALID_ARGUMENT);
static_assert(kLogOnlyFatal == ORT_LOGGING_LEVEL_FATAL);
static_assert(kDeviceAllocator == OrtDeviceAllocator && kDefaultMemory == OrtMemTypeDefault);

#define TYPE(ours, theirs) \\
  static_assert(ToOnnxType(DataType::ours) == ONNX_TENSOR_ELEMENT_DATA_TYPE_##theirs);
TYPE(kBool, BOOL) TYPE(kString, STRING)
TYPE(kI8, INT8) TYPE(kI16, INT16) TYPE(kI32, INT32) TYPE(kI64, INT64)
TYPE(kU8, UINT8) TYPE(kU16, UINT16) TYPE(kU32, UINT32) TYPE(kU64, UINT64)
TYPE(kF16, FLOAT16) TYPE(kBf16, BFLOAT16) TYPE(kF32, FLOAT) TYPE(kF64, DOUBLE)
"""


@pytest.fixture(scope="module")
def header_folder():
    if given := os.environ.get("SHUNTER_ONNXRUNTIME_INCLUDE"):
        return Path(given)
    prefix = ROOT / "build" / "onnxruntime-header"
    if not any(prefix.rglob(HEADER)):
        if shutil.which("micromamba") is None:
            pytest.skip("the header comes through micromamba, or SHUNTER_ONNXRUNTIME_INCLUDE")
        create = ["micromamba", "create", "--quiet", "--yes", "--no-deps", "--prefix", prefix]
        subprocess.run([*create, "--channel", "conda-forge", PACKAGE], check=True)
    return next(prefix.rglob(HEADER)).parent


def compile_checks(header_folder, extra=""):
    command = ["c++", "-std=c++20", "-fsyntax-only", "-I", ROOT, "-isystem", header_folder]
    return subprocess.run(
        [*command, "-x", "c++", "-"], input=CHECKS + extra, capture_output=True, text=True
    )


def test_every_function_has_the_place_and_type_that_the_header_gives_it(header_folder):
    result = compile_checks(header_folder)
    assert result.returncode == 0, result.stderr


def test_a_wrong_place_is_noticed(header_folder):
    result = compile_checks(header_folder, "CHECK(10, Run)")
    assert "static assertion failed" in result.stderr
