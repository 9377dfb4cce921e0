"""A process for each contender. Workers prepare side by side, and are timed one at a time."""

import multiprocessing
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from .command_line import Settings
from .contenders import Contender, Machine

T = TypeVar("T")
_FEW_THREADS = 2
# Importing these takes longer than most rows do, so workers are forks of a process that has them.
_PROCESSES: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
_PROCESSES.set_forkserver_preload(["torch._dynamo", "transformers.models.llama.modeling_llama"])


class Failure(Exception):
    """A worker raised, hung or died."""


def _serve(connection: Connection) -> None:
    """The first request makes the server, and later ones call its methods."""
    server, all_threads = None, torch.get_num_threads()
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            os._exit(0)  # Tearing a GPU down can hang.
        try:
            function, args, every_core = pickle.loads(request)
            torch.set_num_threads(all_threads if every_core else min(_FEW_THREADS, all_threads))
            if server is None:
                server = function(*args)
                reply = server.machine, None
            else:
                reply = getattr(server, function)(*args), None
        except Exception as fault:
            traceback.print_exc(limit=-6)
            reply = None, f"{type(fault).__name__}: {fault}".splitlines()[0][:200]
        # Plain pickle, since multiprocessing's would put tensors in shared memory.
        connection.send_bytes(pickle.dumps(reply))


class Worker:
    """Calls the methods of `server(contender, catalog)` in a process, which is replaced if it is lost."""

    def __init__(self, server: type, contender: Contender, catalog: Callable[[], Any], timeout: float):
        self.contender = contender
        self.machine: Machine | None = None
        self._opening, self.timeout = (server, (contender, catalog), True), timeout
        self._process: Any = None

    def start(self) -> None:
        if self._process:
            return
        self._connection, theirs = _PROCESSES.Pipe()
        process = _PROCESSES.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        self._process = process
        theirs.close()
        try:
            self.machine = self._ask(self._opening)
        except Failure:
            self.stop()
            raise

    def call(self, method: str, *args: Any, every_core: bool = False) -> Any:
        """Workers that are busy at once keep to a few cores each."""
        self.start()
        return self._ask((method, args, every_core))

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.join(30)

    def _ask(self, request: tuple[Any, ...]) -> Any:
        try:
            self._connection.send_bytes(pickle.dumps(request))
            if not self._connection.poll(self.timeout):
                self.stop()
                raise Failure(f"no answer in {self.timeout:g} s")
            value, fault = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.stop()
            raise Failure("the worker died") from None
        if fault:
            raise Failure(fault)
        return value


def side_by_side(task: Callable[[T], object], items: Iterable[T], jobs: int) -> None:
    pool = ThreadPoolExecutor(jobs)
    try:
        list(pool.map(task, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a compile.


def start_all(workers: Sequence[Worker], settings: Settings) -> Machine:
    """Exits unless one of ours has a hardware GPU. Another that cannot start fails its own rows."""

    def start(worker: Worker) -> None:
        try:
            worker.start()
        except Failure as fault:
            print(f"{worker.contender.name} did not start: {fault}", file=sys.stderr)

    side_by_side(start, workers, settings.jobs)
    machines = [worker.machine for worker in workers if worker.machine and worker.machine.gpu]
    if not machines or (any(machine.is_software for machine in machines) and not settings.allow_software):
        sys.exit("No hardware GPU was found, and a software adapter's times say nothing about speed.")
    return machines[0]
