"""Pretrained ONNX models give through the server what ONNX Runtime gives in process."""

import shutil

import numpy as np
import onnxruntime
import shunter
from tritonclient.grpc import InferRequestedOutput

from tests.support import minilm, resnet18
from tests.support.daemon import Daemon
from tests.support.kserve import grpc_client, http_client, infer, start
from tests.support.repository import Repository


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)


def in_process(path, inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (output,) = session.run(None, inputs)
    return output


def serve(repository):
    return Daemon(repository.path.parent / "daemon", ["--devices", "cpu", *repository.flags])


def assert_every_client_gets(expected, daemon, model, inputs, output):
    with grpc_client(daemon) as grpc, http_client(daemon) as http:
        for client in (grpc, http):
            assert_close(infer(client, model, inputs).as_numpy(output), expected)
        # One row each, all at once, so that a model that batches has to part them again.
        rows = [{name: a[i : i + 1] for name, a in inputs.items()} for i in range(len(expected))]
        futures = [start(grpc, model, row) for row in rows * 4]
        answers = [future.result().as_numpy(output) for future in futures]
        assert_close(np.concatenate(answers), np.concatenate([expected] * 4))
    with shunter.connect(daemon.address) as native:
        assert_close(native.model(model)(**inputs), expected)


def test_minilm_as_published_agrees_with_onnx_runtime(tmp_path):
    inputs = minilm.encode()
    path = minilm.download()
    expected = in_process(path, inputs)

    repository = Repository(tmp_path / "models")
    shutil.copyfile(path, repository.path / "bare.onnx")
    repository.write("batched/1/model.onnx", path.read_bytes())
    repository.write("batched/config.pbtxt", "max_batch_size: 8 dynamic_batching {}")
    with serve(repository) as daemon:
        for model in ("bare", "batched"):
            assert_every_client_gets(expected, daemon, model, inputs, minilm.OUTPUT)
        with grpc_client(daemon) as client:
            tokens = infer(client, "bare", inputs).as_numpy(minilm.OUTPUT)
            short = {name: array[:1, :5] for name, array in inputs.items()}
            assert_close(
                infer(client, "bare", short).as_numpy(minilm.OUTPUT), in_process(path, short)
            )

    assert minilm.nearest(tokens, inputs) == [1, 0, 3, 2]


def test_resnet18_agrees_with_onnx_runtime_and_labels_photographs(tmp_path):
    model, images = resnet18.load()
    path = resnet18.export_onnx(model, images, tmp_path / "resnet18.onnx")
    inputs = {"x": images.numpy()}

    config = """
        max_batch_size: 8
        input { name: "x" data_type: TYPE_FP32 dims: [3, 224, 224] }
        output { name: "y" data_type: TYPE_FP32 dims: [1000] label_filename: "labels.txt" }
        dynamic_batching {}"""
    repository = Repository(tmp_path / "models")
    files = {"1/model.onnx": path.read_bytes(), "labels.txt": "\n".join(resnet18.labels())}
    repository.add("resnet18", None, config, files)
    with serve(repository) as daemon, grpc_client(daemon) as client:
        assert_every_client_gets(in_process(path, inputs), daemon, "resnet18", inputs, "y")
        best = [InferRequestedOutput("y", class_count=1)]
        answers = infer(client, "resnet18", inputs, outputs=best).as_numpy("y")
    for (answer,), right in zip(answers, resnet18.PHOTOGRAPHS.values(), strict=True):
        assert answer.decode().split(":")[2] in right
