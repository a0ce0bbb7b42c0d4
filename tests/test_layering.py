"""Dependencies point one way. docs/architecture.md draws them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GRPC = ("grpc/", "grpcpp/", "shunter/v1/shunter.grpc.pb.h", "inference/grpc_service.grpc.pb.h")
KSERVE = ("inference/model_config.pb.h", "inference/grpc_service.pb.h")
MESSAGES = ("google/protobuf/", "shunter/v1/types.pb.h", "shunter/v1/shunter.pb.h")
RING = ("proto/ipc/", "shunter/local/", *MESSAGES)
PUBLIC = ("shunter/client.h", "shunter/types.h", "shunter/vulkan.h", "shunter/abi.h")
WORKER = ("shunter/internal/", *RING)
# What a folder's files may include of the project, gRPC and Protobuf, besides their own folder.
ALLOWED = {
    "base/": (),
    "kernels/": (),
    "proto/ipc/": ("base/", *RING),
    "backends/hal/": ("base/",),
    "backends/onnx/": ("base/", "backends/hal/"),
    "backends/cpu/": ("base/", "backends/hal/", "backends/onnx/", "kernels/abi.h", "kernels/cpu/"),
    "backends/cuda/": ("base/", "backends/hal/", "backends/onnx/", "kernels/cuda/"),
    "backends/vulkan/": ("base/", "backends/hal/", "kernels/vulkan/"),
    "server/module/": ("base/", "backends/hal/", "shunter/module/", *MESSAGES),
    "server/sandbox/": ("base/",),
    "server/scheduler/": ("base/", "backends/hal/"),
    "server/worker/": ("base/", "backends/hal/", "server/module/", "server/scheduler/", *WORKER),
    "server/control/": ("base/", "backends/hal/memory.h", "server/module/", *WORKER),
    "server/serving/": ("base/", "server/control/", "server/module/", *KSERVE, *WORKER),
    "server/api/": ("base/", "server/control/", "server/serving/", *KSERVE, *RING, *GRPC),
    "clients/": ("base/", *PUBLIC, *RING, *GRPC),
}
EXCEPTIONS = {
    "server/api/kserve/elements.h": ("kernels/cpu/element.h",),
    "server/worker/main.cc": (
        *(f"backends/{name}/backend.h" for name in ("cpu", "cuda", "vulkan")),
        "backends/cpu/plugin.h",
        "server/sandbox/sandbox.h",
    ),
    "server/module/onnx_import.cc": ("shunter/internal/onnx.pb.h",),
}
TOPS = ("base", "kernels", "proto", "backends", "server", "clients")
GOVERNED = (*(f"{top}/" for top in TOPS), "tests/", "shunter/", "google/protobuf/", *GRPC, *KSERVE)


def forbidden(name, text):
    (folder,) = (folder for folder in ALLOWED if name.startswith(folder))
    allowed = (folder, *ALLOWED[folder], *EXCEPTIONS.get(name, ()))
    included = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE)
    governed = [path for path in included if path.startswith(GOVERNED) or ".." in path]
    return [path for path in governed if ".." in path or not path.startswith(allowed)]


@pytest.mark.parametrize("top", TOPS)
def test_sources_include_only_what_lies_below_them(top):
    files = [path for path in (ROOT / top).rglob("*") if path.suffix in (".h", ".c", ".cc", ".cu")]
    assert files
    names = {str(path.relative_to(ROOT)): path for path in files}
    found = {name: forbidden(name, path.read_text()) for name, path in names.items()}
    assert not {name: paths for name, paths in found.items() if paths}


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("server/control/a.cc", "server/worker/executor.h"),
        ("server/worker/a.cc", "backends/cpu/backend.h"),
        ("server/control/a.cc", "grpcpp/grpcpp.h"),
        ("backends/cuda/a.cc", "google/protobuf/message.h"),
        ("clients/cpp/a.cc", "../../server/module/module.h"),
    ],
)
def test_a_wrong_include_is_noticed(name, header):
    assert forbidden(name, f'#include "{header}"\n#include <vector>') == [header]
