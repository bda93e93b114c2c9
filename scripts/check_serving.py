"""Load and failure checks of `seqdraft serve` and `generate_dataset`, on loopback.

    python scripts/check_serving.py t5-small -i sentences.txt --prefix "translate English to German: "

Every answer is compared with the library's. The exit status is 1 if any check fails. It kills only processes
that descend from the ones it started. The throughput check needs an otherwise idle machine. It needs the ray extra.
"""

import asyncio
import ipaddress
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import psutil
import typer

from seqdraft import Generator
from seqdraft.lines import read_lines
from seqdraft.serving import generate_dataset, private_ray

PATIENCE = 180  # seconds, after which a request or a start counts as hung
DATA_WORKER = "ray::MapWorker"

Answer = str | int  # the text, or the status of an error; 0 where the connection broke


class ServerProcess:
    """`seqdraft serve` in a child process."""

    def __init__(self, process: psutil.Popen, port: int, log: Path) -> None:
        self.process, self.port, self.log = process, port, log
        self.url = f"http://127.0.0.1:{port}"

    def stop(self, send: Callable[[], None] | None = None) -> list[psutil.Process]:
        """Send SIGTERM, and return the processes that were left running."""
        family = self.process.children(recursive=True)
        (send or self.process.terminate)()
        self.process.wait(60)
        psutil.wait_procs(family, timeout=1)  # Python's resource tracker ends just after its parent
        return [process for process in family if running(process)]


@contextmanager
def started(*arguments: str | Path) -> Iterator[ServerProcess]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "seqdraft", "serve", "--port", str(port), *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it as ignored
        process = psutil.Popen(command, stdout=output, stderr=output, start_new_session=True, preexec_fn=heed)
        server = ServerProcess(process, port, log)
        try:
            with suppress(TimeoutError):
                wait_until(lambda: "Serving " in log.read_text() or server.process.poll() is not None)
            if "Serving " not in log.read_text():
                raise RuntimeError(f"The server did not start:\n{log.read_text()}")
            yield server
        finally:
            if server.process.poll() is None:
                server.stop()


def wait_until(condition: Callable[[], object], pause: float = 0.02) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still waiting after {PATIENCE} seconds.")
        time.sleep(pause)


def running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def titled(root: psutil.Process, start: str, end: str = "") -> list[psutil.Process]:
    """Descendants by their command line. Ray writes a worker's class there, and the method that it is running."""
    found = []
    for process in root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if (title := " ".join(process.cmdline()).strip()).startswith(start) and title.endswith(end):
                found.append(process)
    return found


def replicas_of(root: psutil.Process) -> list[psutil.Process]:
    return titled(root, "", "--multiprocessing-fork")


def listening(root: psutil.Process) -> list[int]:
    """The ports of a process and its descendants."""
    sockets = [each for process in (root, *root.children(recursive=True)) for each in process.net_connections()]
    return [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]


def beyond_loopback(root: psutil.Process) -> list[str]:
    """Each socket of a process and its descendants that is bound or connected to anything but loopback."""
    found = []
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            for end in (end for each in process.net_connections() for end in (each.laddr, each.raddr) if end):
                if not ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback:
                    found.append(f"{process.name()} {end.ip}:{end.port}")
    return found


def load(
    url: str,
    texts: Sequence[str],
    clients: int,
    before: Callable[[int], None] = lambda _: None,
    key: str = "",
    model: str | None = None,
) -> list[Answer]:
    """One request a text, with no retries. `before` is told each one's index. A hang raises TimeoutError."""
    answers: dict[int, Answer] = {}
    todo = enumerate(texts)

    async def client(session: aiohttp.ClientSession) -> None:
        for index, text in todo:
            before(index)
            try:
                async with session.post(f"{url}/v1/completions", json={"prompt": text, "model": model}) as response:
                    answers[index] = (await response.json())["choices"][0]["text"] if response.ok else response.status
            except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError, aiohttp.ClientPayloadError):
                answers[index] = 0

    async def everyone() -> None:
        headers, timeout = {"authorization": f"Bearer {key}"} if key else {}, aiohttp.ClientTimeout(PATIENCE)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    asyncio.run(everyone())
    return [answers[index] for index in range(len(texts))]


def load_with_kill(server: ServerProcess, texts: Sequence[str], clients: int, key: str = "") -> list[Answer]:
    """Kill a replica a quarter of the way through, and wait for the one that replaces it."""
    replicas = replicas_of(server.process)
    answers = load(server.url, texts, clients, lambda at: replicas[0].kill() if at == len(texts) // 4 else None, key)
    wait_until(lambda: len(set(replicas_of(server.process)) - {replicas[0]}) == len(replicas))
    return answers


def dataset_with_kill(root: psutil.Process, model: str | Path, texts: Sequence[str], **options: Any) -> list[str]:
    """The outputs in the order of their rows' ids, from two workers, of which one is killed in the middle of a task."""
    import ray.data

    killed, over = threading.Event(), threading.Event()

    def kill() -> None:
        while not killed.is_set() and not over.wait(0.02):
            for process in titled(root, DATA_WORKER, ".submit")[:1]:
                process.kill()
                killed.set()

    rows = ray.data.from_items([{"id": index, "text": text} for index, text in enumerate(texts)], override_num_blocks=8)
    threading.Thread(target=kill, daemon=True).start()
    try:
        done = generate_dataset(rows, model, workers=2, rows_per_task=max(1, len(texts) // 8), **options).take_all()
    finally:
        over.set()
    if not killed.is_set():
        raise RuntimeError("The job ended before a worker could be killed. Give it more lines.")
    if sorted((row["id"], row["text"]) for row in done) != list(enumerate(texts)):
        raise RuntimeError("Rows were lost, doubled or parted from their ids.")
    return [row["output"] for row in sorted(done, key=lambda row: row["id"])]


def main(
    model: str,
    input: Annotated[Path, typer.Option("--input", "-i", help="One source a line.")],
    prefix: str = "",
    device: str = "cpu",
    threads: Annotated[int | None, typer.Option(help="For the library and the server alike.")] = None,
    requests: Annotated[int, typer.Option(min=16)] = 500,
    clients: Annotated[int, typer.Option(min=1, help="Also the library's batch size.")] = 16,
    least: Annotated[float, typer.Option(help="The share of the library's throughput that passes.")] = 0.85,
    failures: Annotated[bool, typer.Option(help="Also kill a replica and a Ray Data worker.")] = True,
) -> None:
    texts = [line.text for line in islice((line for line in read_lines(input) if not line.blank), requests)]
    if len(texts) < requests:
        sys.exit(f"{input} has {len(texts)} lines of text. Give a longer file, or fewer --requests.")
    warm, passed = texts[: 4 * clients], []

    def report(good: bool, text: str) -> None:
        passed.append(good)
        print("ok    " if good else "FAILED", text, flush=True)

    def same(answers: Sequence[Answer]) -> int:
        return sum(answer == right for answer, right in zip(answers, expected, strict=False))

    with Generator(model, device, threads=threads) as generator:
        generator.generate(warm, prefix, batch_size=clients)
        start = time.perf_counter()
        expected = [result.text for result in generator.generate(texts, prefix, batch_size=clients)]
        library = requests / (time.perf_counter() - start)

    flags = ["--prefix", prefix, "--device", device, *(["--threads", str(threads)] if threads else [])]
    share = 0 if device.startswith("cpu") else 0.5  # of a GPU, for each of two workers
    with started(model, *flags) as server:
        load(server.url, warm, clients)
        start = time.perf_counter()
        answers = load(server.url, texts, clients)
        served = requests / (time.perf_counter() - start)
        report(
            answers == expected,
            f"{clients} clients: {same(answers)} of {requests} answers are the library's ({len(set(expected))} differ "
            "from each other)",
        )
        report(
            served >= least * library,
            f"{served:.1f} requests a second, {served / library:.0%} of the library's {library:.1f} at batch {clients}",
        )
        report(not (open_sockets := beyond_loopback(server.process)), f"sockets beyond loopback: {open_sockets}")

    if failures:
        with started(model, *flags, "--replicas", "2", "--gpus-per-replica", str(share)) as server:
            answers = load_with_kill(server, texts, clients)
            errors = [answer for answer in answers if isinstance(answer, int)]
            report(
                same(answers) + len(errors) == requests and load(server.url, warm, clients) == expected[: len(warm)],
                f"replica killed and replaced: {same(answers)} right answers, {len(errors)} errors {set(errors) or ''}",
            )
            report(not (left := server.stop()), f"processes left after SIGTERM: {left}")
        with private_ray():
            outputs = dataset_with_kill(
                psutil.Process(), model, texts, prefix=prefix, device=device, gpus_per_worker=share
            )
        report(outputs == expected, f"Ray Data worker killed: {same(outputs)} of {requests} outputs are the library's")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    typer.run(main)
