"""Puts ONNX's node tests through Shunter's compiler, and counts against those that IREE passes.

Run it from the repository's root: ./dev exec python -m tests.portable.survey
"""

import argparse
import collections
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import shunter

from tests.portable import node_cases
from tests.support import vulkan

TARGETS = ("cpu", "vulkan")


def work(cases, taken, known, log):
    with (
        tempfile.TemporaryDirectory() as folder,
        vulkan.start(Path(folder, "daemon")) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(cases):
                return
            case = cases[index]
            for target in (each for each in TARGETS if (case.name, each) not in known):
                verdict = node_cases.judge(case, client, f"{target}:0", Path(folder))
                row = {"name": case.name, "target": target, **vars(verdict)}
                row["iree"] = node_cases.iree_passes(case, target)
                with log.open("a") as file:
                    file.write(json.dumps(row) + "\n")


def read(log):
    rows = map(json.loads, log.read_text().splitlines())
    return {(row["name"], row["target"]): row for row in rows}


def report(rows):
    for target in TARGETS:
        for iree in (True, False):
            chosen = [row for row in rows if (row["target"], row["iree"]) == (target, iree)]
            counts = collections.Counter(row["outcome"] for row in chosen).most_common()
            parts = ", ".join(f"{n} ({n / len(chosen):.1%}) {outcome}" for outcome, n in counts)
            print(f"{target}: of {len(chosen)} that IREE {'passes' if iree else 'fails'}, {parts}")
    wrong = [row for row in rows if row["outcome"] == node_cases.WRONG]
    for row in wrong:
        print(f"wrong on {row['target']}: {row['name']}: {row['detail']}")
    return not wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="run only so many, chosen with a fixed seed")
    parser.add_argument("--log", type=Path, help="keep each verdict here, and go on from any there")
    flags = parser.parse_args()
    os.environ["SHUNTER_COMPILE_CACHE"] = ""
    cases = node_cases.sample(flags.sample)
    with tempfile.NamedTemporaryFile() as unnamed:
        log = flags.log or Path(unnamed.name)
        log.touch()
        arguments = cases, multiprocessing.Value("i"), read(log), log
        context = multiprocessing.get_context("fork")
        workers = [context.Process(target=work, args=arguments) for _ in os.sched_getaffinity(0)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        names = {case.name for case in cases}
        right = report([row for row in read(log).values() if row["name"] in names])
    return int(not right or any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
