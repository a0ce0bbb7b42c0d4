"""Loading, naming and unloading modules."""

import uuid

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE
from tests.support.errors import fails
from tests.support.modules import pack


@pytest.fixture
def constant(tmp_path):
    """Packs a module that no other test has loaded, and that returns `value` from a weight."""

    def make(value):
        manifest = f"""
          name: "constant-{uuid.uuid4().hex}"
          weights {{ name: "w" data {{ file: "w.npy" }} }}
          entry_points {{
            name: "get"
            outputs {{ name: "y" type: I32 }}
            programs {{
              targets: ["cpu", "cuda", "vulkan"]
              commands {{ copy {{ from {{ buffer: "w" }} to {{ buffer: "y" }} }} }}
            }}
          }}"""
        return pack(tmp_path / str(value), manifest, {"w.npy": np.array(value, np.int32)})

    return make


def test_a_module_describes_its_entry_points(increment):
    parameter = np.dtype(np.float32), ("n",), 16
    assert increment.info.label == "general"
    assert increment.signature == shunter.Signature(
        "increment",
        (shunter.Dimension("n", 0, 1 << 22),),
        (shunter.Parameter("x", *parameter),),
        (shunter.Parameter("y", *parameter),),
    )


def test_a_name_outlives_its_client_until_it_is_unloaded(client, address, device, constant):
    with shunter.connect(address) as loader:
        info = loader.load(constant(1), name="outlives", device=device).info
    assert (info.names, info.devices) == (("outlives",), (device,))
    assert info in client.modules()
    model = client.model("outlives").using(device=device)
    assert model() == 1
    model.unload()
    with fails("NOT_FOUND", "outlives"):
        model()
    assert info.id not in [each.id for each in client.modules()]


def test_loading_under_a_name_replaces_what_had_it(client, device, constant):
    model = client.load(constant(1), name="replaced", device=device)
    assert model() == 1
    client.load(constant(2), name="replaced")
    assert model() == 2
    model.unload()


def test_clients_that_load_one_file_share_one_module(client, address, device, constant):
    file = constant(3)
    mine = client.load(file, device=device)
    with shunter.connect(address) as other:
        theirs = other.load(file, device=device)
        assert [each.id for each in client.modules()].count(theirs.info.id) == 1
        mine.unload()
        assert theirs() == 3
        theirs.unload()
    with fails("NOT_FOUND", mine.info.id):
        mine()


def test_submitted_work_keeps_an_unloaded_module(client, queue, constant):
    model, gate = client.load(constant(4)), client.timeline()
    y = client.zeros(queue.device, (), np.int32)
    submission = queue.call(model, [], [y], wait=[(gate, 1)])
    model.unload()
    gate.signal(1)
    submission.wait(PATIENCE)
    assert y.numpy() == 4
