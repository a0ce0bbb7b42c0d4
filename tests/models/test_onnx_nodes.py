"""ONNX's own node tests pass through the server wherever ONNX Runtime passes them in process."""

import collections
import ctypes

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import TensorProto
from tritonclient.utils import InferenceServerException

from tests.support.daemon import Daemon
from tests.support.kserve import grpc_client, infer
from tests.support.onnx_cases import check, collect, why_untestable
from tests.support.repository import Repository

PASSED, FAILED = "pass through the server", "fail only through the server"
# Far fewer would mean that the comparison itself has broken.
LEAST_PASSED = 1500


def run_with_bfloat16(session, inputs):
    """ONNX Runtime's Python API takes and gives that type only as bare memory."""

    def wrap(array):
        if array.dtype != ml_dtypes.bfloat16:
            return onnxruntime.OrtValue.ortvalue_from_numpy(array)
        from_bits = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
        return from_bits(array.view(np.uint16), TensorProto.BFLOAT16)

    def unwrap(value):
        if value.element_type() != TensorProto.BFLOAT16:
            return value.numpy().copy()
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())

    dense = {name: array.copy() for name, array in inputs.items()}
    values = session.run_with_ort_values(None, {name: wrap(a) for name, a in dense.items()})
    return [unwrap(value) for value in values]


def run_in_process(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    if any(
        each.type == "tensor(bfloat16)" for each in session.get_inputs() + session.get_outputs()
    ):
        outputs = run_with_bfloat16(session, inputs)
    else:
        # It would send the repr of a bytes object.
        decode = np.vectorize(bytes.decode, otypes=[object])
        outputs = session.run(
            None, {name: decode(a) if a.dtype == object else a for name, a in inputs.items()}
        )
    return {each.name: array for each, array in zip(session.get_outputs(), outputs, strict=True)}


def why_left_out(case):
    if reason := why_untestable(case):
        return reason
    try:
        check(case, lambda inputs: run_in_process(case.model, inputs))
    except Exception:  # ONNX Runtime's errors have no base class of their own.
        return "fail in ONNX Runtime itself"
    return None


def check_through_server(case, repository, client):
    def run(inputs):
        result = infer(client, case.name, inputs)
        return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}

    repository.add(case.name, case.model)
    try:
        client.load_model(case.name)
        check(case, run)
        client.unload_model(case.name)
    finally:
        repository.remove(case.name)


def test_node_tests_pass_wherever_onnx_runtime_passes_them(tmp_path, record_property):
    cases = collect()
    repository = Repository(tmp_path / "models")
    flags = ["--devices", "cpu", "--model-control-mode", "explicit", *repository.flags]
    counts, failures = collections.Counter(), []
    with Daemon(tmp_path / "daemon", flags) as daemon, grpc_client(daemon) as client:
        for case in cases:
            if reason := why_left_out(case):
                counts[reason] += 1
                continue
            try:
                check_through_server(case, repository, client)
                counts[PASSED] += 1
            except (AssertionError, KeyError, InferenceServerException) as error:
                counts[FAILED] += 1
                failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")

    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    record_property(f"Of ONNX's {len(cases)} node tests", summary)
    assert not failures, "\n".join(failures)
    assert counts[PASSED] >= LEAST_PASSED
