"""A local client written from the specification alone, which can break any of its rules."""

import contextlib
import mmap
import os
import socket
import struct

from tests.support.daemon import eventually
from tests.support.wire import Wire

RING_BYTES = 1 << 20
# Where each ring starts, and where its fields lie within it.
TO_WORKER, FROM_WORKER, CLOSURE = (64 + n * (192 + RING_BYTES) for n in range(3))
WRITTEN, READ, DATA = 0, 64, 192
BARRIER, CALL, COPY, FILL, REFUSAL, CANCEL, FENCE = range(1, 8)


def step(kind, id, payload=b"", queue=0, waits=(), signals=()):
    points = b"".join(struct.pack("<QQ", *point) for point in (*waits, *signals))
    return struct.pack("<IHHQQQ", kind, len(waits), len(signals), id, queue, 0) + points + payload


class RawClient(contextlib.ExitStack):
    def __init__(self, address, join=True):
        super().__init__()
        self.wire = Wire(address)
        events = self.wire.stream("OpenSession", [{}], timeout=600)
        self.callback(events.cancel)
        event = next(events)
        self.session = event.session
        self.socket = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.socket.settimeout(60)
        self.socket.connect("\0" + event.local_socket[1:])
        if join:
            _, (self.page_fd,) = self.request(join={"session": self.session, "abi_version": 1})

    def encode(self, name, /, **fields):
        return self.wire.message(name)(**fields).SerializeToString()

    def create(self, kind, **fields):
        return self.wire.call(f"Create{kind}", session=self.session, **fields).value

    def request(self, fds=(), **fields):
        """The reply and its fds."""
        socket.send_fds(self.socket, [self.encode("shunter.local.v1.Request", **fields)], fds)
        return self.reply()

    def reply(self):
        packet, fds, _, _ = socket.recv_fds(self.socket, 65536, 2)
        for fd in fds:
            self.callback(os.close, fd)
        return self.wire.message("shunter.local.v1.Reply").FromString(packet), fds

    def attach(self):
        _, (self.rings_fd, self.doorbell) = self.request(attach="cpu:0")
        self.rings = mmap.mmap(self.rings_fd, 0)
        # An aligned store through this is one instruction.
        self._words = memoryview(self.rings).cast("Q")
        self._written = self._read = 0

    def send(self, record):
        """False if the ring has no room."""
        data = struct.pack("<I", len(record)) + record
        if self._written + len(data) - self._words[(TO_WORKER + READ) // 8] > RING_BYTES:
            return False
        start = self._written % RING_BYTES
        first, rest = data[: RING_BYTES - start], data[RING_BYTES - start :]
        for place, part in ((start, first), (0, rest)):
            self.rings[TO_WORKER + DATA + place : TO_WORKER + DATA + place + len(part)] = part
        self.publish(self._written + len(data))
        return True

    def publish(self, written):
        self._words[(TO_WORKER + WRITTEN) // 8] = self._written = written
        os.eventfd_write(self.doorbell, 1)

    def has_completion(self):
        return self._words[(FROM_WORKER + WRITTEN) // 8] > self._read

    def receive(self):
        """A completion's id, code and message."""
        eventually(self.has_completion)
        record = self._take(*struct.unpack("<I", self._take(4)))
        self._words[(FROM_WORKER + READ) // 8] = self._read
        return *struct.unpack_from("<QI", record), record[16:].decode()

    def closure(self):
        code, size = struct.unpack_from("<II", self.rings, CLOSURE)
        return (code, self.rings[CLOSURE + 8 : CLOSURE + 8 + size].decode()) if code else None

    def _take(self, size):
        places = range(self._read, self._read + size)
        self._read += size
        return bytes(self.rings[FROM_WORKER + DATA + place % RING_BYTES] for place in places)
