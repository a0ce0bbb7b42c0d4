"""Finding devices, choosing one, and refusing what one cannot run."""

import os

import numpy as np
import pytest
import shunter

from tests.support import vulkan
from tests.support.daemon import Daemon
from tests.support.errors import fails
from tests.support.modules import pack
from tests.support.repository import Repository
from tests.vulkan.shaders import scale

X = np.arange(100, dtype=np.float32)

COPY = """name: "copy" entry_points { name: "forward"
  inputs { name: "x" type: F32 shape: "100" } outputs { name: "y" type: F32 shape: "100" }
  programs { targets: ["vulkan", "cpu"]
    commands { copy { from { buffer: "x" } to { buffer: "y" } } } } }"""


def test_vulkan_is_looked_for_unless_the_list_leaves_it_out(shared_daemon, tmp_path):
    with Daemon(tmp_path, devices=None) as daemon, shunter.connect(daemon.address) as client:
        assert "vulkan:0" in [each.name for each in client.devices()]
    with shunter.connect(shared_daemon.address) as client:
        assert "vulkan" not in [each.target for each in client.devices()]
        assert "vulkan" not in client.missing_devices()


@pytest.mark.parametrize(
    ("variable", "reason"),
    [
        ("LD_LIBRARY_PATH", "Vulkan is not installed"),
        ("VK_DRIVER_FILES", "no Vulkan driver"),
        ("VK_LAYER_PATH", "VK_LAYER_KHRONOS_validation is not installed"),
    ],
)
def test_a_missing_device_has_a_reason(tmp_path, variable, reason):
    """Each variable is pointed at a folder that holds only a broken library."""
    (tmp_path / "libvulkan.so.1").write_text("not a library")
    # A prebuilt daemon may find its other libraries this way.
    kept = [os.environ.get(variable, "")] * (variable == "LD_LIBRARY_PATH")
    environment = {
        variable: os.pathsep.join(filter(None, [str(tmp_path), *kept])),
        "SHUNTER_VULKAN_VALIDATE": str(int("LAYER" in variable)),
    }
    with (
        Daemon(tmp_path / "daemon", ["--devices", "cpu,vulkan"], environment) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        assert reason in client.missing_devices()["vulkan"]
        with fails("NOT_FOUND", reason):
            client.queue("vulkan:0")


def test_hardware_comes_before_the_cpu_and_software_after_it(client, tmp_path):
    devices = client.devices()
    places = [1 if each.target == "cpu" else 2 * vulkan.is_software(each) for each in devices]
    assert places == sorted(places)
    model = client.load(pack(tmp_path, COPY))
    assert model.info.devices == (devices[0].name,) and not vulkan.is_software(devices[0])


def test_a_module_with_nothing_else_runs_on_vulkan_unasked(client, tmp_path):
    model = client.load(scale(tmp_path))
    assert model.info.devices == ("vulkan:0",)
    np.testing.assert_array_equal(model(X), 2 * X)
    with fails("FAILED_PRECONDITION", "no program for cpu", "made for vulkan"):
        client.load(scale(tmp_path), device="cpu:0")


def extension(name):
    return {"#version 450": f"#version 450\n#extension {name} : require"}


NEEDS_CLOCK = extension("GL_ARB_shader_clock") | {"x[i];": "x[i] + clock2x32ARB().x;"}
MANY = "".join(f"layout(binding = {i}) buffer B{i} {{ float b{i}; }};" for i in range(2, 41))

BEYOND_LAVAPIPE = {
    "capability": (NEEDS_CLOCK, "capability ShaderClockKHR"),
    "extension": (
        extension("GL_EXT_subgroup_uniform_control_flow")
        | {"main()": "main() [[subgroup_uniform_control_flow]]"},
        '"SPV_KHR_subgroup_uniform_control_flow"',
    ),
    "threads": ({"x = 64": "x = 64, local_size_y = 32"}, "2048 threads in a workgroup"),
    "shared_memory": (
        {"void main() {": "shared vec3 s[1 << 16]; void main() { s[n] = vec3(1);"},
        "1048576 bytes of shared memory",
    ),
    "push_constants": (
        {
            "factor; }": "factor; float more[98]; }",
            "f32: 2": "f32: 2" + "} arguments { f32: 1" * 98,
        },
        "400 bytes of push constants",
    ),
}


@pytest.mark.parametrize("case", BEYOND_LAVAPIPE)
def test_a_kernel_that_needs_more_than_the_device_has_is_refused(client, lavapipe, tmp_path, case):
    edits, cause = BEYOND_LAVAPIPE[case]
    with fails("FAILED_PRECONDITION", 'kernel "scale"', cause, "llvmpipe"):
        client.load(scale(tmp_path, edits), device=lavapipe)


def test_too_many_bindings_are_refused(client, lavapipe, tmp_path):
    edits = {
        "void main() {": MANY + "void main() { y[0] = b40;",
        "f32: 2": "f32: 2" + "} arguments { null: true" * 39,
    }
    with fails("FAILED_PRECONDITION", "41 bindings", "is 32"):
        client.load(scale(tmp_path, edits), device=lavapipe)


@pytest.mark.parametrize(("edits", "factor"), [({}, 3), (NEEDS_CLOCK, 2)])
def test_the_newest_form_that_can_run_is_chosen(client, lavapipe, tmp_path, edits, factor):
    scale(tmp_path / "newer", edits | {"factor *": "3 *"})
    newer = 'code { data { file: "newer/scale.comp" } architecture: "vulkan1.3" }'
    module = scale(tmp_path, {'comp" } }': f'comp" }} }} {newer}'})
    np.testing.assert_array_equal(client.load(module, device=lavapipe)(X), factor * X)


ONE_SHAPE = {"min: 1 max: 100000000": "min: 100 max: 100"}

UNFIT_CALLS = {
    "grid": ({'"cdiv(n, 64)"': '["1", "70000"]'}, ["grid axis 1 is 70000", "65535"]),
    "offset": ({'buffer: "x"': 'buffer: "x" offset: "4"'}, ["argument 0", "multiple of 16"]),
    "alignment": (
        {'name: "y"': 'name: "y" alignment: 4'},
        ["argument 1", "alignment of 4", "needs 16"],
    ),
    "range": (
        {
            'buffer: "x"': 'buffer: "s"',
            "commands": 'scratch { name: "s" size: "8589934592" } commands',
        },
        ["argument 0", "spans 8589934592 bytes"],
    ),
}


@pytest.mark.parametrize("case", UNFIT_CALLS)
@pytest.mark.parametrize("shapes", [{}, ONE_SHAPE], ids=["many", "one"])
def test_a_dispatch_that_no_shape_fits_is_refused_at_load(client, lavapipe, tmp_path, case, shapes):
    edits, mentions = UNFIT_CALLS[case]
    with fails("FAILED_PRECONDITION", "scale/forward", "scaling", *mentions):
        client.load(scale(tmp_path, edits | shapes), device=lavapipe)


UNFIT_SHAPES = {
    "grid": ({'"cdiv(n, 64)"': '["cdiv(n, 64)", "select(n == 100, 70000, 1)"]'}, "is 70000"),
    "offset": ({'buffer: "x"': 'buffer: "x" offset: "4 * (n == 100)"'}, "multiple of 16"),
}


@pytest.mark.parametrize("case", UNFIT_SHAPES)
def test_a_limit_that_some_shapes_break_waits_for_a_call_with_one(client, lavapipe, tmp_path, case):
    edits, cause = UNFIT_SHAPES[case]
    model = client.load(scale(tmp_path, edits | {"min: 1 ": "min: 100 "}), device=lavapipe)
    with fails("FAILED_PRECONDITION", "scale/forward", "scaling", cause):
        model(X)
    np.testing.assert_array_equal(model(np.tile(X, 2)), np.tile(2 * X, 2))
    with fails("FAILED_PRECONDITION", "scale/forward", "scaling", cause):
        client.load(scale(tmp_path, edits | ONE_SHAPE), device=lavapipe)


def test_scratch_that_does_not_fit_is_refused(client, tmp_path):
    scratch = f'scratch {{ name: "s" size: "{1 << 45}" }}'
    fill = 'commands { fill { to { buffer: "s" size: "4" } } }'
    edits = {"commands": f"{scratch} {fill} commands"}
    model = client.load(scale(tmp_path, edits))
    with fails("RESOURCE_EXHAUSTED", "scratch", "32.0 TiB"):
        model(X)
    with fails("RESOURCE_EXHAUSTED", "scratch", "32.0 TiB"):
        client.load(scale(tmp_path, edits | ONE_SHAPE))


def test_the_pipeline_cache_outlives_the_daemon_and_may_be_damaged(tmp_path):
    module = scale(tmp_path)

    def run():
        with shunter.connect(daemon.address) as client:
            np.testing.assert_array_equal(client.load(module)(X), 2 * X)

    with vulkan.start(tmp_path / "daemon", "--log-level", "debug") as daemon:
        run()
        (cache,) = daemon.state_dir.glob("cache/vulkan-pipelines-*")
        assert "pipeline cache" not in daemon.log
        daemon.restart()
        assert daemon.log.count("read the pipeline cache") == 1
        cache.write_bytes(damaged := cache.read_bytes()[:-1])
        daemon.restart()
        run()
        assert daemon.log.count("read the pipeline cache") == 1 and "is damaged" in daemon.log
        assert cache.read_bytes() != damaged


@pytest.mark.parametrize("group", ["kind: KIND_GPU", "count: 2"])
def test_a_repository_puts_no_instance_on_a_software_device(tmp_path, lavapipe, group):
    repository = Repository(tmp_path / "models")
    repository.add("copy", pack(tmp_path / "copy", COPY), f"instance_group {{ {group} }}")
    with (
        vulkan.start(tmp_path / "daemon", *repository.flags) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        devices = client.model("copy").info.devices
        assert devices and lavapipe not in devices
