"""A device serves more modules than fit in its budget."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE, ramp
from tests.support import vulkan
from tests.support.daemon import eventually
from tests.support.errors import fails
from tests.support.weighty import MIB, WIDTH, answer, pack_weighty, save_weighty_onnx

BUDGET = 96 * MIB
# Three fit, with room to spare for the tensors, which a GPU rounds up to 2 MiB each.
SIZE = 24 * MIB + 4096
COUNT = 12
assert COUNT * SIZE >= 3 * BUDGET


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Every third also needs scratch."""
    directory = tmp_path_factory.mktemp("weighty")
    return [
        pack_weighty(directory, number, SIZE, 4 * WIDTH if number % 3 else 4 * MIB)
        for number in range(COUNT)
    ]


@pytest.fixture(scope="module")
def small_daemon(tmp_path_factory, files):
    directory = tmp_path_factory.mktemp("small")
    with vulkan.start(directory, "--memory-budget", str(BUDGET), others="cpu,cuda") as daemon:
        with shunter.connect(daemon.address) as client:
            for number, file in enumerate(files):
                client.load(file, name=f"weighty{number}")
        yield daemon


@pytest.fixture(params=["ring", "grpc"])
def connect(request, small_daemon, monkeypatch):
    if request.param == "grpc":
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    return lambda: shunter.connect(small_daemon.address)


@pytest.fixture
def user(connect, device):
    with connect() as client:
        yield User(client, device)


@pytest.fixture
def metric(small_daemon, device):
    return lambda name: small_daemon.metrics()[f'shunter_{name}{{device="{device}"}}']


class User:
    def __init__(self, client, device):
        self.client, self.device = client, device
        self.models = [
            client.model(f"weighty{number}").using(device=device, timeout=PATIENCE)
            for number in range(COUNT)
        ]

    def check(self, *numbers):
        for number in numbers:
            x = ramp(WIDTH) - number
            np.testing.assert_array_equal(self.models[number](x), answer(number, SIZE, x))

    def submit(self, numbers, queues=1, **options):
        """Submits all the calls at once. Returns what waits for them and checks their answers."""
        lines = [self.client.queue(self.device) for _ in range(queues)]
        buffer = self.client.buffer(self.device, 1024 * (1 + len(numbers)))
        x = buffer.view(np.float32, [WIDTH])
        x.write(ramp(WIDTH))
        calls = []
        for place, number in enumerate(numbers):
            y = buffer.view(np.float32, [2 * WIDTH], 1024 * (1 + place))
            model = self.models[number]
            calls.append((number, y, lines[place % queues].call(model, [x], [y], **options)))

        def check():
            for number, y, submission in calls:
                submission.wait(PATIENCE)
                np.testing.assert_array_equal(y.numpy(), answer(number, SIZE, ramp(WIDTH)))

        return check


def test_modules_of_three_times_the_budget_are_served_in_turn(user, metric):
    user.check(*range(COUNT))
    reloads, evictions = metric("reloads_total"), metric("evictions_total")
    user.check(*range(COUNT))
    assert metric("reloads_total") == reloads + COUNT
    assert metric("evictions_total") == evictions + COUNT
    assert 3 * SIZE <= metric("memory_bytes") <= BUDGET


def test_only_the_least_recently_used_makes_way(user, metric):
    user.check(1, 2, 4, 1, 5)
    reloads = metric("reloads_total")
    user.check(4, 1, 5)
    assert metric("reloads_total") == reloads
    user.check(2)
    assert metric("reloads_total") == reloads + 1


@pytest.mark.parametrize("queues", [1, COUNT])
def test_calls_that_need_more_modules_at_once_than_fit_take_turns(user, queues):
    user.submit([*range(COUNT)] * 2, queues)()


def test_several_clients_get_right_answers_at_once(connect, device):
    def use(seed):
        choose = random.Random(seed)
        with connect() as client:
            user = User(client, device)
            user.check(*choose.choices(range(COUNT), k=8))
            user.submit(choose.choices(range(COUNT), k=8), queues=2)()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(use, range(6)))


def test_calls_that_wait_on_a_timeline_keep_no_module_on_the_device(user):
    user.check(0, 1, 2)
    start = user.client.timeline()
    check = user.submit([0, 1, 2, 0], queues=3, wait=[(start, 1)])
    user.check(3, 4, 5)
    user.client.buffer(user.device, 3 * SIZE).release()
    start.signal(1)
    check()


def test_an_evicted_module_still_runs_the_calls_made_before_its_unloading(user, tmp_path):
    user.models.append(user.client.load(pack_weighty(tmp_path, COUNT, SIZE), device=user.device))
    start = user.client.timeline()
    check = user.submit([COUNT], wait=[(start, 1)])
    # This follows the call to the daemon.
    user.client.queue(user.device).barrier().wait(PATIENCE)
    user.models[COUNT].unload()
    user.check(0, 1, 2, 3)
    start.signal(1)
    check()


def test_a_module_that_buffers_have_crowded_out_fails_until_they_go(user, metric):
    user.check(1)
    buffer = user.client.buffer(user.device, BUDGET - 20 * MIB)
    with fails("RESOURCE_EXHAUSTED", "weighty1", "evicted", "budget"):
        user.check(1)
    buffer.release()
    eventually(lambda: metric("memory_bytes") < SIZE)
    user.check(1)


def test_a_request_that_could_never_fit_evicts_nothing(user, metric):
    held = user.client.buffer(user.device, BUDGET // 2)
    user.check(1)
    evictions = metric("evictions_total")
    with fails("RESOURCE_EXHAUSTED", "budget"):
        user.client.buffer(user.device, held.size + MIB)
    assert metric("evictions_total") == evictions


def test_onnx_models_are_evicted_too(small_daemon, tmp_path):
    size, count, x = 8 * MIB, 14, ramp(WIDTH)
    with shunter.connect(small_daemon.address) as client:
        models = [
            client.load(save_weighty_onnx(tmp_path, number, size), device="cpu:0")
            for number in range(count)
        ]
        reloads = 'shunter_reloads_total{device="cpu:0"}'
        before = small_daemon.metrics()[reloads]
        for number, model in enumerate(models):
            np.testing.assert_array_equal(model(x), answer(number, size, x))
        assert small_daemon.metrics()[reloads] == before + count


@pytest.mark.parametrize("debug", [None, "synchronous"])
def test_calls_whose_scratch_needs_the_room_of_busy_modules_all_run(
    small_daemon, device, tmp_path_factory, debug
):
    """Three of these fit, but only two beside the scratch. A debugged call takes it in steps."""
    directory, x = tmp_path_factory.mktemp("scratch"), ramp(WIDTH)
    with shunter.connect(small_daemon.address) as client:
        files = [pack_weighty(directory, number, SIZE, 28 * MIB) for number in range(4)]
        models = [client.load(file, device=device) for file in files]
        given = client.upload(device, x)
        outputs = client.buffer(device, 1024 * 12)
        queues = [client.queue(device, debug=debug) for _ in range(1 if debug else 4)]
        calls = []
        for place in range(12):
            y, number = outputs.view(np.float32, [2 * WIDTH], 1024 * place), place % 4
            queue = queues[place // 3 % len(queues)]
            calls.append((number, y, queue.call(models[number], [given], [y])))
        for number, y, submission in calls:
            submission.wait(PATIENCE)
            np.testing.assert_array_equal(y.numpy(), answer(number, SIZE, x))
