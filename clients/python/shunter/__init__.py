"""The Python client of the Shunter daemon.

with shunter.connect() as daemon:
    model = daemon.load("resnet50.shunt")
    logits = model(image)
"""

from shunter._arrays import bfloat16
from shunter._buffer import Buffer, ExportedMemory, Tensor
from shunter._daemon import Daemon, Device, connect
from shunter._error import Error, StatusCode
from shunter._model import Dimension, Model, ModuleInfo, Parameter, Signature
from shunter._queue import Notice, Queue, Submission, Timeline

__all__ = [
    "Buffer",
    "Daemon",
    "Device",
    "Dimension",
    "Error",
    "ExportedMemory",
    "Model",
    "ModuleInfo",
    "Notice",
    "Parameter",
    "Queue",
    "Signature",
    "StatusCode",
    "Submission",
    "Tensor",
    "Timeline",
    "bfloat16",
    "connect",
]
