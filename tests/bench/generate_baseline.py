"""The baselines of `./dev bench generate`: decode steps from torch.compile, a process for each."""

import contextlib
import multiprocessing
import time

import gpt2
import torch
import transformers


def load(name):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


class TransformersDecoder(torch.nn.Module):
    """The library's own model and StaticCache."""

    def __init__(self, model, context):
        super().__init__()
        self.model, self.cache = model, transformers.StaticCache(model.config, context)
        self.last = torch.zeros([], dtype=torch.int32, device=model.device)
        self.inputs = []

    def _predict(self, tokens):
        logits = self.model(tokens, past_key_values=self.cache, use_cache=True).logits
        self.last.copy_(gpt2.argmax(logits[0, -1]))

    def prefill(self, prompt):
        self.cache.reset()
        self._predict(prompt[None])

    def forward(self):
        self._predict(self.last.view(1, 1))


class PlainDecoder(torch.nn.Module):
    """The step that Shunter runs, with its weights stored by output as Shunter stores them."""

    def __init__(self, model, context):
        super().__init__()
        for layer in model.modules():
            if isinstance(layer, transformers.Conv1D):
                layer.weight.data = layer.weight.data.T.contiguous().T
        config = model.config
        shape = config.n_layer, 2, config.n_head, config.n_embd // config.n_head, context
        self.first, self.step = gpt2.Prefill(model), gpt2.Step(model)
        self.cache = torch.zeros(shape, device=model.device)
        self.last = torch.zeros([], dtype=torch.int32, device=model.device)
        self.position = torch.zeros_like(self.last)
        # The same memory, as tensors that Inductor takes to be separate. All layers then share
        # their kernels, which are tuned once. A step does not use the entries that it writes.
        self.inputs = [torch.from_dlpack(layer) for layer in self.cache]

    def _record(self, results, positions):
        self.cache[..., positions] = results["entries"].T.unflatten(0, self.cache.shape[:-1])
        self.last.copy_(results["token"])

    def prefill(self, prompt):
        self._record(self.first(prompt), slice(len(prompt)))
        self.position.fill_(len(prompt))

    def forward(self, *layers):
        self._record(self.step(self.last, self.position, layers), self.position[None])
        self.position.add_(1)


class SummingDecoder(PlainDecoder):
    """Inductor generates every product, and fuses what surrounds it."""

    def __init__(self, model, context):
        super().__init__(model, context)
        for layer in model.modules():
            if isinstance(layer, transformers.Conv1D):
                layer.forward = lambda x, self=layer: (
                    (x[..., None, :] * self.weight.T).sum(-1) + self.bias
                )


# Each with its settings of Inductor. With the tuning, it also generates the last product.
KINDS = {
    "transformers' StaticCache": (TransformersDecoder, {}),
    "plain, cuBLAS": (PlainDecoder, {}),
    "plain, tuned Triton products": (SummingDecoder, {"coordinate_descent_tuning": True}),
}


class Baseline(contextlib.AbstractContextManager):
    """Starts compiling at once, but times nothing on the GPU until `prepare`."""

    def __init__(self, kind, model, context, prompt):
        processes = multiprocessing.get_context("spawn")
        self._pipe, other = processes.Pipe()
        self._process = processes.Process(target=_serve, args=(other, kind, model, context, prompt))
        self._process.start()
        other.close()

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    def prepare(self):
        """Tunes and records the graph. Returns its kernels' times."""
        self._pipe.send(None)
        return self._pipe.recv()

    def generate(self, end, limit):
        """Returns the tokens, and those a second. The prefill and its token are not counted."""
        self._pipe.send((end, limit))
        return self._pipe.recv()


@torch.no_grad()
def _serve(pipe, kind, model, context, prompt):
    from torch._inductor.compile_fx import compile_fx

    def inductor(graph, inputs):
        compiled = compile_fx(graph, inputs)
        # Triton's choices are timed in the first call, which needs a quiet GPU.
        pipe.recv()
        return compiled

    make, settings = kind
    settings = {"freezing": True, "max_pointwise_cat_inputs": 64, "compile_threads": 1} | settings
    # Dynamo reads these too: if only Inductor had them, the weights would not be frozen.
    for name, value in settings.items():
        setattr(torch._inductor.config, name, value)
    decoder, prompt = make(load(model).cuda(), context), torch.tensor(prompt).cuda()
    decoder.prefill(prompt)
    step = torch.compile(decoder, backend=inductor, fullgraph=True, dynamic=False)
    for _ in range(3):
        step(*decoder.inputs)
    pinned, graph = torch.zeros([], dtype=torch.int32).pin_memory(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(*decoder.inputs)
        pinned.copy_(decoder.last, non_blocking=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    pipe.send([(event.name, event.device_time) for event in profile.events() if event.device_time])

    stream, latest = torch.cuda.current_stream(), pinned.numpy()
    while True:
        end, limit = pipe.recv()
        decoder.prefill(prompt)
        tokens = [decoder.last.item()]
        start = time.perf_counter()
        while tokens[-1] != end and len(tokens) < limit:
            graph.replay()
            stream.synchronize()
            tokens.append(int(latest))
        pipe.send((tokens, (len(tokens) - 1) / (time.perf_counter() - start)))
