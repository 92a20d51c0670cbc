"""`frcnn serve` under several clients: its speed beside Detector's own, /health meanwhile, and its memory."""

import argparse
import http.client
import itertools
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import torch

from frcnn import Detector
from frcnn.datasets.images import IMAGE_SUFFIXES
from frcnn.inference.loading import tune_process

WARM_UP = 8  # pictures
HEALTH_PAUSE = 0.25  # seconds


@contextmanager
def server(options: argparse.Namespace) -> Iterator[tuple[str, psutil.Process]]:
    keys = [f"ckpt_path={options.model}", "port=0", f"trainer.accelerator={options.accelerator}"]
    keys += [f"size={options.size or 'null'}", f"proposals={options.proposals or 'null'}"]
    with subprocess.Popen(
        [sys.executable, "-m", "frcnn", "serve", *keys], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            hosts = (found[1] for line in process.stdout if (found := re.match(r"Serving at http://(\S+)", line)))
            yield next(hosts, None) or sys.exit("The server did not start."), psutil.Process(process.pid)
        finally:
            process.terminate()
            process.communicate()


def ask(connection: http.client.HTTPConnection, path: str, body: bytes | None = None) -> None:
    connection.request("POST" if body else "GET", path, body)
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        sys.exit(f"{path}: {response.status} {answer.decode()}")


def send(host: str, pictures: list[bytes], clients: int) -> tuple[float, list[float]]:
    """The seconds that all took, and those of each /health meanwhile."""
    waiting, lock, health = iter(pictures), threading.Lock(), []

    def take() -> bytes | None:
        with lock:
            return next(waiting, None)

    def client() -> None:
        with closing(http.client.HTTPConnection(host)) as connection:
            for picture in iter(take, None):
                ask(connection, "/detect", picture)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool, closing(http.client.HTTPConnection(host)) as connection:
        calls = [pool.submit(client) for _ in range(clients)]
        while wait(calls, HEALTH_PAUSE).not_done:
            asked = time.perf_counter()
            ask(connection, "/health")
            health.append(time.perf_counter() - asked)
        for call in calls:
            call.result()
    return time.perf_counter() - start, health


def throughput(options: argparse.Namespace, pictures: list[bytes], host: str, process: psutil.Process) -> None:
    """The two take turns, so that a drift of the machine's speed cancels."""
    tune_process()
    device = options.accelerator.replace("gpu", "cuda")
    detector = Detector.load(options.model, device=device, size=options.size, proposals=options.proposals)
    detector(pictures[:WARM_UP])
    own_wall = own_cpu = served_wall = 0.0
    health, cpu_before = [], sum(process.cpu_times()[:2])
    for _ in range(options.rounds):
        wall, cpu = time.perf_counter(), time.process_time()
        detector(pictures)
        own_wall, own_cpu = own_wall + time.perf_counter() - wall, own_cpu + time.process_time() - cpu
        seconds, waits = send(host, pictures, options.clients)
        served_wall, health = served_wall + seconds, health + waits
    served_cpu, count = sum(process.cpu_times()[:2]) - cpu_before, options.rounds * len(pictures)
    print(f"{count} pictures, {options.clients} clients, {torch.get_num_threads()} threads")
    for clock, own, served in (("wall", own_wall, served_wall), ("CPU", own_cpu, served_cpu)):
        print(f"By {clock} time: Detector {count / own:.2f}/s, the server {count / served:.2f}/s, {own / served:.1%}")
    if health:
        print(f"/health meanwhile: median {statistics.median(health) * 1e3:.1f} ms, longest {max(health) * 1e3:.1f} ms")


def memory(options: argparse.Namespace, pictures: list[bytes], host: str, process: psutil.Process) -> None:
    for done in range(1, options.rounds + 1):
        send(host, pictures, options.clients)
        print(f"After {done * len(pictures):,} requests: {process.memory_info().rss / 2**20:.1f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["throughput", "memory"])
    parser.add_argument("model", type=Path, help="a checkpoint or an .onnx file")
    parser.add_argument("pictures", type=Path, help="a folder; its pictures are repeated if there are too few")
    parser.add_argument("--count", type=int, help="pictures in a round (default: 64, or 1,000 for memory)")
    parser.add_argument("--rounds", type=int, help="(default: 4, or 10 for memory)")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--accelerator", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--size", type=int, help="with --proposals, makes the model quicker, as in `frcnn predict`")
    parser.add_argument("--proposals", type=int)
    options = parser.parse_args()
    measure, count, rounds = (memory, 1000, 10) if options.measure == "memory" else (throughput, 64, 4)
    count, options.rounds = options.count or count, options.rounds or rounds

    files = sorted(file for file in options.pictures.rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES)
    pictures = list(itertools.islice(itertools.cycle(map(Path.read_bytes, files)), count))
    with server(options) as (host, process):
        send(host, pictures[:WARM_UP], options.clients)
        measure(options, pictures, host, process)


if __name__ == "__main__":
    main()
