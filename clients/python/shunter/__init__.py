"""The Python client of the Shunter daemon.

with shunter.connect() as daemon:
    model = daemon.load("resnet50.shunt")
    logits = model(image)
"""

from shunter._arrays import bfloat16
from shunter._attachments import Callback, File
from shunter._buffer import Buffer, ExportedMemory, Tensor
from shunter._daemon import Daemon, Device, connect
from shunter._error import Error, StatusCode
from shunter._model import Dimension, Model, ModelSequence, ModuleInfo, Parameter, Signature
from shunter._queue import Notice, Queue, Submission, Timeline

__all__ = [
    "Buffer",
    "Callback",
    "Daemon",
    "Device",
    "Dimension",
    "Error",
    "ExportedMemory",
    "File",
    "Model",
    "ModelSequence",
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
