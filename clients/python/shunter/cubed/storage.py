"""Reads and writes the blocks of one of a plan's arrays."""

import contextlib
import functools
import itertools
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numcodecs
import numpy as np
import zarr
from cubed.utils import normalize_chunks
from numpy.typing import NDArray
from zarr.codecs import BytesCodec, ZstdCodec
from zarr.core.buffer import cpu
from zarr.core.sync import sync

from .errors import ComputeError
from .graph import Shape, Source

Selection = tuple[slice, ...]


class Stored:
    """The array behind one of Cubed's proxies, which is opened at its first use."""

    def __init__(self, name: str, proxy: Any, *, shared: bool) -> None:
        """`shared` says that other processes write to it too."""
        self.name, self.array, self._proxy, self._shared = name, proxy.array, proxy, shared
        self.dtype: np.dtype[Any] = np.dtype(self.array.dtype)
        chunks = normalize_chunks(proxy.chunks, shape=self.array.shape, dtype=self.dtype)
        self._edges = [[0, *itertools.accumulate(sizes)] for sizes in chunks]
        self.chunks: Shape = tuple(proxy.chunks)
        self._writing = threading.Lock()

    @property
    def fields(self) -> dict[str | None, np.dtype[Any]]:
        """Cubed keeps its own records as a group of arrays, and gives functions a dict of them."""
        if self.dtype.names is None or isinstance(self.array, zarr.Array):
            return {None: self.dtype}
        return {field: self.dtype[field] for field in self.dtype.names}

    def blocks(self) -> Iterator[Shape]:
        return itertools.product(*(range(len(edges) - 1) for edges in self._edges))

    def selection(self, block: Shape) -> Selection:
        if any(not 0 <= i < len(e) - 1 for i, e in zip(block, self._edges, strict=True)):
            raise ComputeError(f"{self.name} has no chunk {block}")
        return tuple(slice(e[i], e[i + 1]) for i, e in zip(block, self._edges, strict=True))

    def shape(self, block: Shape) -> Shape:
        return tuple(each.stop - each.start for each in self.selection(block))

    def is_aligned(self, units: Shape) -> bool:
        """Whether no two blocks share a piece of storage of that shape."""
        pairs = zip(self._edges, units, strict=True)
        return all(edge % unit == 0 for edges, unit in pairs for edge in edges[1:-1])

    @functools.cached_property
    def opened(self) -> Any:
        return self._proxy.open()

    def _field(self, field: str | None) -> tuple[Any, str | None]:
        """The array that holds it, and its name there if that holds whole records."""
        return (self.opened[field], None) if isinstance(self.opened, dict) else (self.opened, field)

    def fetch(self, block: Shape) -> Any:
        """As Cubed's own executors would read it."""
        with self._naming(self.opened, block):
            data = self.opened[self.selection(block)]
        if isinstance(data, dict):
            return {field: np.asarray(each) for field, each in data.items()}
        return np.asarray(data)

    def source(self, block: Shape, field: str | None) -> Source:
        read = functools.partial(self._read, block, field)
        return Source(self.fields[field], self.shape(block), read, (self.name, block, field))

    def _read(self, block: Shape, field: str | None, out: NDArray[Any]) -> None:
        (array, _), selection = self._field(field), self.selection(block)
        with self._naming(array, block):
            if not isinstance(array, zarr.Array):
                out[...] = array[selection]
            elif not _read_directly(array, selection, out):
                array.get_basic_selection(selection, out=cpu.NDBuffer.from_numpy_array(out))

    def write(self, block: Shape, field: str | None, data: Any) -> None:
        """Zarr's stores replace a chunk or a shard whole, so none is ever half written."""
        (array, inner), selection = self._field(field), self.selection(block)
        # Zarr would take just a corner of too large a block.
        data = np.broadcast_to(data, self.shape(block))
        with self._turn(array):
            if inner is not None:
                array.set_basic_selection(selection, data, fields=inner)
            elif not _write_directly(array, selection, data):
                array[selection] = data

    def _turn(self, array: Any) -> contextlib.AbstractContextManager[object]:
        units = getattr(array, "shards", None) or array.chunks
        if self.is_aligned(units):
            return contextlib.nullcontext()
        if self._shared:
            raise ComputeError(
                f"{self.name} is written in blocks of {self.chunks} but stored in pieces of "
                f"{units}, so workers would overwrite each other; rechunk it to match"
            )
        return self._writing

    @contextlib.contextmanager
    def _naming(self, array: Any, block: Shape) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each codec and store has its own.
            where = f" at {array.store_path}" if isinstance(array, zarr.Array) else ""
            message = f"cannot read chunk {block} of {self.name}{where}: {error}"
            raise ComputeError(message) from error


def _plain_chunk(array: Any, selection: Selection, data: NDArray[Any]) -> str | None:
    """The key of the chunk that holds just the bytes of `data`, raw or under Zstandard."""
    if not isinstance(array, zarr.Array) or array.metadata.zarr_format != 3 or not selection:
        return None
    layout, *compressors = array.metadata.codecs
    if (
        type(layout) is not BytesCodec
        or (layout.endian is not None and layout.endian.value != sys.byteorder)
        or [type(each) for each in compressors] not in ([], [ZstdCodec])
        or (data.dtype, data.shape) != (array.dtype, array.chunks)
        or not (data.dtype.kind in "biufc" and data.dtype.isnative and data.flags.c_contiguous)
        or any(
            s.start % n or s.stop > end
            for s, n, end in zip(selection, data.shape, array.shape, strict=True)
        )
    ):
        return None
    coordinates = tuple(s.start // n for s, n in zip(selection, data.shape, strict=True))
    return str(array.metadata.encode_chunk_key(coordinates))


def _read_directly(array: Any, selection: Selection, out: NDArray[Any]) -> bool:
    """Decodes a local file straight into `out`, where Zarr would make two copies on the way."""
    key = _plain_chunk(array, selection, out)
    if key is None or type(array.store) is not zarr.storage.LocalStore:
        return False
    path, flat = array.store.root / array.path / key, out.reshape(-1).view(np.uint8)
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if not array.compressors:
            return os.fstat(file.fileno()).st_size == out.nbytes == file.readinto(flat)
        if _decoded_size(file.read(18)) != out.nbytes:
            return False
        encoded = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    numcodecs.Zstd().decode(encoded, flat)
    return True


def _decoded_size(header: bytes) -> int | None:
    """From a Zstandard frame's header. The decoder would leave the rest of its output stale."""
    if len(header) < 18 or header[:4] != b"\x28\xb5\x2f\xfd" or header[4] & 3:
        return None
    one_segment = header[4] >> 5 & 1
    start, width = 6 - one_segment, (one_segment, 2, 4, 8)[header[4] >> 6]
    return int.from_bytes(header[start : start + width], "little") + 256 * (width == 2)


def _write_directly(array: Any, selection: Selection, data: NDArray[Any]) -> bool:
    """Encodes on this thread, where Zarr would make its copies on the one that all tasks share."""
    if (key := _plain_chunk(array, selection, data)) is None or array.read_only:
        return False
    encoded: Any = data.reshape(-1).view(np.uint8)
    for codec in array.compressors:
        encoded = numcodecs.Zstd(codec.level, codec.checksum).encode(encoded)
    # A store in memory keeps what it is given, and `data` will be reused.
    sync((array.store_path / key).set(cpu.Buffer.from_bytes(bytes(encoded))))
    return True
