"""ResNet-50 for `./dev bench sharing`: its module, and torch.compile in a process of its own."""

import itertools

import torch

from tests.bench.models import compile_module
from tests.bench.models_baseline import build, make_input
from tests.bench.sharing_fleet import PATIENCE, Member

MODEL = "resnet50"
# More than are ever in flight.
EVENTS = 16


class Compiler:
    def __init__(self, clients):
        self._images = make_input(MODEL, clients)

    def compile(self, folder):
        return compile_module(MODEL, "unspecialized", folder)

    @torch.no_grad()
    def samples(self):
        """Each client's image, and what eager f32 makes of it on the CPU."""
        expected = build(MODEL).float()(self._images.float()).numpy()
        return list(zip(self._images.numpy()[:, None], expected[:, None], strict=True))


class Baseline(Member):
    """As that of `./dev bench models`: static shapes, freezing, channels-last and a CUDA graph."""

    def __init__(self, clients, number, turns):
        torch.set_grad_enabled(False)
        # Dynamo reads this too.
        torch._inductor.config.freezing = True
        torch._inductor.config.compile_threads = 1
        torch.backends.cudnn.benchmark = True
        self._model = build(MODEL).cuda()
        self._input = make_input(MODEL, clients)[number : number + 1].cuda()
        self._leads, self._turns = number == 0, turns

    def prepare(self):
        """On all of them at once. The first fills Inductor's caches for the others."""
        from torch._inductor.compile_fx import compile_fx

        cached, compiled_by_all, gpu = self._turns

        def inductor(graph, inputs):
            if self._leads:
                return compile_fx(graph, inputs)
            cached.wait(PATIENCE)
            compiled = compile_fx(graph, inputs)
            # cuDNN's choices are timed in the first call, which needs a quiet GPU.
            compiled_by_all.wait(PATIENCE)
            gpu.acquire(timeout=PATIENCE)
            return compiled

        self._compiled = torch.compile(self._model, backend=inductor, fullgraph=True, dynamic=False)
        for _ in range(3):
            self._compiled(self._input)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._output = self._compiled(self._input)
        torch.cuda.synchronize()
        # What tuning has used must not count against it.
        torch.cuda.empty_cache()
        self._events = itertools.cycle([torch.cuda.Event() for _ in range(EVENTS)])
        if self._leads:
            cached.set()
        else:
            gpu.release()

    def begin(self):
        self._graph.replay()
        event = next(self._events)
        event.record()
        return event.synchronize

    def take_result(self):
        result = self._output.cpu().numpy()
        self._output.zero_()
        torch.cuda.synchronize()
        return result
