"""Writes model repositories in Triton's layout."""

import tempfile
from pathlib import Path

import onnx

# A module is given by the path of its file.
Model = onnx.ModelProto | Path


class Repository:
    """Whatever it adds appears at once, so a daemon that polls never sees half of it."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.flags = ["--model-repository", str(path)]

    def add(
        self,
        name: str,
        model: Model | dict[int, Model] | None,
        config: str | bytes | None = None,
        files: dict[str, str | bytes] | None = None,
    ) -> None:
        """`model` is version 1, or several by version, or None for an ensemble."""
        contents = dict(files or {})
        if config is not None:
            contents["config.pbtxt"] = config
        for version, each in (model if isinstance(model, dict) else {1: model}).items():
            if isinstance(each, Path):
                contents[f"{version}/model.shunt"] = each.read_bytes()
            elif each is not None:
                contents[f"{version}/model.onnx"] = each.SerializeToString()
        with tempfile.TemporaryDirectory(dir=self.path.parent) as staging:
            folder = Path(staging) / name
            (folder / "1" if model is None else folder).mkdir(parents=True)
            for relative, data in contents.items():
                _write(folder / relative, data)
            _move_in(folder, self.path / name)

    def write(self, relative: str, data: str | bytes) -> None:
        with tempfile.TemporaryDirectory(dir=self.path.parent) as staging:
            _write(Path(staging) / relative, data)
            _move_in(Path(staging), self.path)

    def remove(self, relative: str) -> None:
        with tempfile.TemporaryDirectory(dir=self.path.parent) as staging:
            (self.path / relative).rename(Path(staging) / "removed")


def _write(path: Path, data: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)


def _move_in(source: Path, destination: Path) -> None:
    if destination.is_dir():
        for child in sorted(source.iterdir()):
            _move_in(child, destination / child.name)
    else:
        source.replace(destination)
