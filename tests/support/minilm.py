"""all-MiniLM-L6-v2, as it is published in ONNX."""

from pathlib import Path

from huggingface_hub import hf_hub_download

NAME = "Xenova/all-MiniLM-L6-v2"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
OUTPUT = "last_hidden_state"


def download(file: str = "onnx/model.onnx") -> Path:
    return Path(hf_hub_download(NAME, file))
