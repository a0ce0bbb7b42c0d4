"""The models of `./dev bench models`, and their baseline: torch.compile in a process of its own."""

import contextlib
import copy
import multiprocessing
import time

import torch

from tests.support.networks import Apply, network

SEQUENCE = 128


def build(name):
    """The model in f16. Both sides run this one, so they get the same inputs in the same layout."""
    model = network(name).model()
    if name == "resnet50":
        # Images arrive as [batch, height, width, 3], which is channels-last.
        model = model.to(memory_format=torch.channels_last)
        return Apply(lambda resnet, images: resnet(images.permute(0, 3, 1, 2)), model)

    # Under tracing, transformers builds a mask even when given none, which would cost the baseline
    # its fastest attention. An implementation that it has no mask function for gets none.
    import transformers

    interface = transformers.AttentionInterface()
    interface.register("unmasked", interface["sdpa"])
    model.config._attn_implementation = "unmasked"
    return Apply(lambda bert, tokens: bert(tokens).last_hidden_state, model)


def make_input(name, batch):
    generator = torch.manual_seed(batch)
    if name == "resnet50":
        return torch.randn(batch, 224, 224, 3, generator=generator).half()
    return torch.randint(30000, (batch, SEQUENCE), generator=generator)


class Baseline(contextlib.AbstractContextManager):
    """Starts compiling at once, but times nothing on the GPU until `prepare`."""

    def __init__(self, name, batch):
        context = multiprocessing.get_context("spawn")
        self._pipe, other = context.Pipe()
        self._process = context.Process(target=_serve, args=(other, name, batch))
        self._process.start()
        other.close()

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    def wait_until_compiled(self):
        self._pipe.recv()

    def prepare(self):
        """Tunes and records the graph. Returns its output, eager f32's, and its kernels' times."""
        self._pipe.send(None)
        return self._pipe.recv()

    def seconds(self, calls, singly=False):
        """With `singly`, it waits for each call before it makes the next."""
        self._pipe.send((calls, singly))
        return self._pipe.recv()


@torch.no_grad()
def _serve(pipe, name, batch):
    from torch._inductor.compile_fx import compile_fx

    def inductor(graph, inputs):
        compiled = compile_fx(graph, inputs)
        # Triton's and cuDNN's choices are timed in the first call, which needs a quiet GPU.
        pipe.send(None)
        pipe.recv()
        return compiled

    model, given = build(name).cuda(), make_input(name, batch).cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wide = given.float() if given.is_floating_point() else given
        expected = copy.deepcopy(model).float()(wide).cpu().numpy()

    # Dynamo reads this too: if only Inductor had it, the weights would be inputs and stay unfolded.
    torch._inductor.config.freezing = True
    torch._inductor.config.compile_threads = 1
    torch.backends.cudnn.benchmark = True
    compiled = torch.compile(model, backend=inductor, fullgraph=True, dynamic=False)
    for _ in range(3):
        compiled(given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = compiled(given)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    kernels = [(event.name, event.device_time) for event in profile.events() if event.device_time]
    pipe.send((output.cpu().numpy(), expected, kernels))
    stream = torch.cuda.current_stream()
    while True:
        calls, singly = pipe.recv()
        start = time.perf_counter()
        for _ in range(calls):
            graph.replay()
            if singly:
                stream.synchronize()
        stream.synchronize()
        pipe.send(time.perf_counter() - start)
