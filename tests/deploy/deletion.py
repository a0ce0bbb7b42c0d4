"""Deletes a pod under load, from within the cluster's network, and prints what became of the calls.

Arguments: the pod's name, its address, then the other pods' addresses. The variables SHUNTER_CA and
SHUNTER_TOKEN are an admin's, and SERVER_NAME is a name in the certificate.
"""

import collections
import concurrent.futures
import http.client
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time

import numpy as np
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support import kserve
from tests.support.daemon import eventually

HELD_CALLS = 32
HELD_SECONDS = 12
HEADERS = {"authorization": f"Bearer {os.environ['SHUNTER_TOKEN']}"}


def connect(addresses):
    """Balances as a client of the headless Service does, less the look-up of its name."""
    options = [*kserve.CHANNEL_OPTIONS, ("grpc.lb_policy_name", "round_robin")]
    options.append(("grpc.ssl_target_name_override", os.environ["SERVER_NAME"]))
    target = "ipv4:" + ",".join(f"{address}:8001" for address in addresses)
    return tritonclient.grpc.InferenceServerClient(
        target, ssl=True, root_certificates=os.environ["SHUNTER_CA"], channel_args=options
    )


def pending(address):
    context = ssl.create_default_context(cafile=os.environ["SHUNTER_CA"])
    connection = http.client.HTTPConnection(address)
    plain = socket.create_connection((address, 8000))
    connection.sock = context.wrap_socket(plain, server_hostname=os.environ["SERVER_NAME"])
    connection.request("GET", "/metrics", headers=HEADERS)
    lines = connection.getresponse().read().decode().splitlines()
    connection.close()
    return sum(float(x.split()[-1]) for x in lines if x.startswith("shunter_pending_requests"))


def outcome(client, model, x, added):
    try:
        y = kserve.call(client, model, x, headers=HEADERS)
    except InferenceServerException as error:
        return "refused" if "UNAVAILABLE" in error.status() else str(error)
    return "right" if np.array_equal(y, x + added) else "wrong"


def main(pod, doomed, *others):
    balanced, direct = connect([doomed, *others]), connect([doomed])
    stop = threading.Event()

    def stream():
        seen = collections.Counter()
        while not stop.is_set():
            last = outcome(balanced, "adds", np.array([seen.total()], np.float32), 3)
            seen[last] += 1
            stop.wait(0.002 if last == "right" else 0.05)
        return seen

    def calls_made(address):
        statistics = connect([address]).get_inference_statistics("adds", headers=HEADERS)
        return statistics.model_stats[0].inference_count

    with concurrent.futures.ThreadPoolExecutor(HELD_CALLS + 5) as pool:
        streams = [pool.submit(stream) for _ in range(4)]
        try:
            eventually(lambda: all(calls_made(address) > 100 for address in (doomed, *others)))
            # The model answers at the time that it is given, so these outlast the pod's SIGTERM.
            end = np.array([time.time() + HELD_SECONDS])
            held = [pool.submit(outcome, direct, "late", end, 1) for _ in range(HELD_CALLS)]
            eventually(lambda: pending(doomed) >= HELD_CALLS + len(streams))
            delete = ["kubectl", "delete", "pod", pod]
            deletion = pool.submit(subprocess.run, delete, check=True, capture_output=True)
            eventually(lambda: not is_ready(direct))
            unanswered = sum(not call.done() for call in held)
            deletion.result()
            after = outcome(balanced, "adds", np.ones(1, np.float32), 3)
        finally:
            stop.set()
    report = {
        "held": collections.Counter(call.result() for call in held),
        "unanswered at SIGTERM": unanswered,
        "streamed": sum((each.result() for each in streams), collections.Counter()),
        "afterwards": after,
    }
    print(json.dumps(report))


def is_ready(client):
    try:
        return client.is_server_ready()
    except InferenceServerException:
        return False


if __name__ == "__main__":
    main(*sys.argv[1:])
