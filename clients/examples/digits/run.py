"""Trains a digit classifier, packs it as a module, and runs it on every device of a daemon.

The images are scikit-learn's copy of the test set of "Optical Recognition of Handwritten Digits",
by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shunter
from numpy.typing import NDArray
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from sklearn.model_selection import train_test_split  # type: ignore[import-untyped]
from sklearn.neural_network import MLPClassifier  # type: ignore[import-untyped]
from sklearn.preprocessing import StandardScaler  # type: ignore[import-untyped]

BATCH = 90
ROUNDS = 20


@dataclass
class HeldOut:
    """Images that training never saw, their labels, and scikit-learn's own predictions."""

    pixels: NDArray[np.uint8]
    labels: NDArray[np.int64]
    reference: NDArray[np.int64]


def train(directory: Path) -> HeldOut:
    """Writes the weights that digits.txtpb names."""
    images, labels = load_digits(return_X_y=True)
    known, unseen, known_labels, unseen_labels = train_test_split(
        images, labels, test_size=5 * BATCH, stratify=labels, random_state=0
    )
    scaler = StandardScaler().fit(known)
    network = MLPClassifier([128], learning_rate_init=0.01, random_state=0)
    network.fit(scaler.transform(known), known_labels)
    weights = {
        "mean": scaler.mean_,
        "deviation": scaler.scale_,
        "hidden_matrix": network.coefs_[0],
        "hidden_bias": network.intercepts_[0],
        "score_matrix": network.coefs_[1],
        "score_bias": network.intercepts_[1],
    }
    for name, array in weights.items():
        np.save(directory / f"{name}.npy", np.ascontiguousarray(array, np.float32))
    print(f"trained on {len(known)} handwritten digits; {len(unseen)} are held out", flush=True)
    pixels = unseen.astype(np.uint8).reshape(-1, 8, 8)
    return HeldOut(pixels, unseen_labels, network.predict(scaler.transform(unseen)))


def pack(directory: Path, targets: set[str]) -> Path:
    for name in ("digits.txtpb", "kernels.c", "kernels.cu", "standardize.comp", "pick_best.comp"):
        shutil.copy(Path(__file__).with_name(name), directory)
    command = ["shunter", "pack", "digits.txtpb", "-o", "digits.shunt"]
    # Left to itself, pack builds each target whose compiler it finds, and nvcc is slow.
    if "cuda" not in targets and shutil.which("glslc"):
        command += ["--target", ",".join(sorted(targets))]
    subprocess.run(command, cwd=directory, check=True)
    return directory / "digits.shunt"


def classify(
    daemon: shunter.Daemon, model: shunter.Model, device: str, pixels: NDArray[np.uint8]
) -> tuple[NDArray[np.int32], float]:
    """Returns the predictions, and the median time to make them all."""
    preprocess, predict = model.using(entry="preprocess"), model.using(entry="classify")
    first_stage, second_stage = daemon.queue(device), daemon.queue(device)
    preprocessed = daemon.timeline()
    batches = [
        (
            daemon.upload(device, batch),
            daemon.zeros(device, [BATCH, 64], np.float32),
            daemon.zeros(device, [BATCH], np.int32),
        )
        for batch in pixels.reshape(-1, BATCH, 8, 8)
    ]

    times = []
    step = 0
    for _ in range(ROUNDS):
        start = time.perf_counter()
        pending = []
        # Nothing here waits, so one batch is preprocessed while the one before it is classified.
        for images, features, digits in batches:
            step += 1
            point = [(preprocessed, step)]
            first_stage.call(preprocess, [images], [features], signal=point)
            pending.append(second_stage.call(predict, [features], [digits], wait=point))
        for submission in pending:
            submission.wait()
        times.append(time.perf_counter() - start)
    return np.concatenate([digits.numpy() for _, _, digits in batches]), float(np.median(times))


@contextlib.contextmanager
def own_daemon(directory: Path) -> Iterator[str]:
    """Runs a daemon on a free port, and gives its address."""
    command = ["shunterd", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    command += ["--state-dir", str(directory / "state"), "--log-level", "warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stdout.readline() if process.stdout else ""
            if "grpc=" not in ready:
                sys.exit("shunterd did not start")
            yield ready.partition("grpc=")[2].split()[0]
        finally:
            process.terminate()


def run(daemon: shunter.Daemon, directory: Path) -> None:
    devices = daemon.devices()
    held_out = train(directory)
    model = daemon.load(pack(directory, {device.target for device in devices}))
    for target, reason in daemon.missing_devices().items():
        print(f"no {target} device: {reason}")

    for device in devices:
        print(f"\n{device.name}: {device.description}")
        if device.target not in model.info.targets:
            print(f"  left out: no compiler for {device.target} kernels was found")
            continue
        digits, seconds = classify(daemon, model, device.name, held_out.pixels)
        right, count = np.sum(digits == held_out.labels), len(digits)
        print("  predicted", *digits[:30], "...")
        print("  labelled ", *held_out.labels[:30], "...")
        print(f"  accuracy  {right / count:.1%} ({right} of {count})")
        print(f"  time      {seconds * 1e3:.2f} ms for {count} images, in batches of {BATCH}")
        if differing := np.sum(digits != held_out.reference):
            sys.exit(f"{differing} predictions differ from scikit-learn's")
        print("  every prediction agrees with scikit-learn's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="a running daemon (default: start one)")
    address = parser.parse_args().address
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            address = address or stack.enter_context(own_daemon(directory))
            run(stack.enter_context(shunter.connect(address)), directory)
        except shunter.Error as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
