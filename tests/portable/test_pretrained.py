"""One file for each pretrained model gives the reference answers on every device."""

import onnxruntime
import torch
from shunter.compile import from_onnx, from_torch

from tests.support import minilm, resnet18, vulkan


def test_the_suite_covers_vulkan():
    vulkan.check_coverage()
    assert vulkan.survey().devices


def test_minilm_from_onnx(everywhere, path):
    source = minilm.download()
    ranges = {"batch_size": (1, 64), "sequence_length": (1, 512)}
    module = everywhere(from_onnx(source, path, dimensions=ranges))
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    inputs = minilm.encode()
    for rows, columns in ((1, 1), (1, 13), (3, 8), (4, 32)):
        part = {name: array[:rows, :columns] for name, array in inputs.items()}
        module.check(part.values(), *session.run(None, part), tolerance=1e-4)
    short = {name: array[:, :16] for name, array in inputs.items()}
    for model in module.models.values():
        assert minilm.nearest(model(**short), short) == [1, 0, 3, 2]


def test_resnet18_from_onnx(everywhere, path):
    model, images = resnet18.load()
    source = resnet18.export_onnx(model, images, path.with_suffix(".onnx"))
    module = everywhere(from_onnx(source, path))
    with torch.no_grad():
        expected = model(images).numpy()
    module.check([images.numpy()[:1]], expected[:1], tolerance=1e-4)
    # Lavapipe takes half a minute for each image.
    module.models.pop(vulkan.find_lavapipe(), None)
    module.check([images.numpy()], expected, tolerance=1e-4)
    for best, right in zip(expected.argmax(1), resnet18.PHOTOGRAPHS.values(), strict=True):
        assert resnet18.labels()[best] in right


def test_resnet18_from_pytorch(everywhere, path):
    model, images = resnet18.load()
    targets, crops = ["cpu", "vulkan"], images[:, :, 80:144, 80:144].contiguous()
    from_torch(model, crops, path, targets=targets, dimensions={"batch": (1, 8)})
    module = everywhere(path, targets)
    for part in (crops[:1], crops):
        with torch.no_grad():
            module.check([part.numpy()], model(part).numpy(), tolerance=1e-4)
