"""A pretrained ResNet-18, and photographs for it."""

import warnings
from pathlib import Path

import PIL.Image
import skimage.data
import timm
import torch

# Photographs that ship with scikit-image, and the ImageNet classes that describe them.
PHOTOGRAPHS = {"chelsea": {"tabby", "tiger cat", "Egyptian cat"}, "coffee": {"espresso", "cup"}}


def load():
    """The model, and the photographs as a batch."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photographs = [PIL.Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOGRAPHS]
    return model, torch.stack([prepare(photograph) for photograph in photographs])


def labels():
    classes = timm.data.ImageNetInfo()
    return [classes.index_to_description(i).split(",")[0] for i in range(1000)]


def export_onnx(model, images, path: Path) -> Path:
    """From `x` to `y`, with a dimension `batch`."""
    names = {"input_names": ["x"], "output_names": ["y"]}
    axes = {name: {0: "batch"} for name in "xy"}
    # The newer exporter needs another package, and takes several times as long.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(model, (images,), path, dynamo=False, dynamic_axes=axes, **names)
    return path
