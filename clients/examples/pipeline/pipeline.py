"""A producer, the daemon and a consumer pass frames through one buffer, with no copy.

Start a daemon, then run this. One timeline says whose turn it is. For frame n, the producer raises
it to 3n + 1, the daemon to 3n + 2 and the consumer to 3n + 3.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import shunter

SHAPE = (1080, 1920)
FRAME_BYTES = SHAPE[0] * SHAPE[1]
FRAMES = 30


def produce(daemon: shunter.Daemon) -> None:
    with tempfile.TemporaryDirectory() as directory:
        module = Path(directory) / "invert.shunt"
        manifest = Path(__file__).with_name("invert.txtpb")
        subprocess.run(["shunter", "pack", manifest, "-o", module], check=True)
        invert = daemon.load(module)

    buffer, turn = daemon.buffer("cpu:0", 2 * FRAME_BYTES), daemon.timeline()
    frame, negative = (buffer.view(np.uint8, SHAPE, offset) for offset in (0, FRAME_BYTES))

    # Tokens are secrets, so they go through a pipe and not the command line.
    command = [sys.executable, __file__, "consume"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as consumer:
        assert consumer.stdin
        print(buffer.grant(), turn.grant(may_signal=True), file=consumer.stdin, flush=True)

        # The daemon's part is all submitted now, before any frame exists.
        queue = daemon.queue("cpu:0")
        for n in range(FRAMES):
            queue.call(
                invert, [frame], [negative], wait=[(turn, 3 * n + 1)], signal=[(turn, 3 * n + 2)]
            )

        pixels = np.from_dlpack(frame)
        for n in range(FRAMES):
            pixels[:] = n
            turn.signal(3 * n + 1)
            # If the consumer dies, this raises.
            turn.wait(3 * n + 3)
    sys.exit(consumer.returncode)


def consume(daemon: shunter.Daemon) -> None:
    buffer_token, timeline_token = input().split()
    buffer, turn = daemon.accept_buffer(buffer_token), daemon.accept_timeline(timeline_token)
    pixels = np.from_dlpack(buffer.view(np.uint8, SHAPE, FRAME_BYTES))
    right = 0
    for n in range(FRAMES):
        turn.wait(3 * n + 2)
        right += int(np.all(pixels == 255 - n))
        turn.signal(3 * n + 3)
    print(f"the consumer saw {right} of {FRAMES} frames inverted")


if __name__ == "__main__":
    with shunter.connect() as connection:
        (consume if sys.argv[1:] == ["consume"] else produce)(connection)
