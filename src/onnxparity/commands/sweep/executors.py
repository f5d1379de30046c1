"""Where the items of a sweep are judged: here, in local processes, or on a Dask cluster."""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnxparity import progress, system
from onnxparity.commands.sweep.judging import release
from onnxparity.errors import UsageError
from onnxparity.options import CommandOptions
from onnxparity.wording import one_line

_CONNECT_SECONDS = 10
_GO_ON = "With --jsonl, the same command goes on from here"


@dataclass(frozen=True)
class Executor:
    submit: Callable[..., Callable[[], Any]]
    """Takes a function and its arguments, and gives a function that waits for the result."""
    width: int
    """How many items to keep under way."""


def executor(options: CommandOptions, folder: Path, start_log: Callable[[], None]) -> AbstractContextManager[Executor]:
    jobs, scheduler = options.jobs, options.scheduler
    if scheduler and jobs > 1:
        raise UsageError("--jobs does not go with --scheduler: the cluster's workers decide how much runs at once")
    if scheduler:
        return _on_dask(scheduler, options.timeout)
    return _in_processes(jobs, folder, start_log) if jobs > 1 else _here()


@contextmanager
def _here() -> Iterator[Executor]:
    try:
        yield Executor(partial, 1)
    finally:
        release()


@contextmanager
def _in_processes(jobs: int, folder: Path, start_log: Callable[[], None]) -> Iterator[Executor]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _prepare, (folder, start_log))
    try:
        yield Executor(lambda *call: pool.submit(*call).result, 4 * jobs)
    except BrokenExecutor as error:
        raise UsageError(f"one of the jobs was killed, perhaps for lack of memory. {_GO_ON}") from error
    finally:
        for process in multiprocessing.active_children():  # their own workers end with them
            process.kill()
        pool.shutdown(cancel_futures=True)


def _prepare(folder: Path, start_log: Callable[[], None]) -> None:
    """Ctrl-C is for the command, which then ends its jobs and removes the folder with all their files."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tempfile.tempdir = str(folder)
    start_log()
    threading.Thread(target=_end_with_command, args=(os.getppid(), folder), daemon=True).start()


def _end_with_command(command: int, folder: Path) -> None:
    system.wait_for_end_of_parent(command)
    system.remove(folder)
    os._exit(1)


@contextmanager
def _on_dask(address: str, timeout: float) -> Iterator[Executor]:
    """Dask itself runs a lost task again, so a killed worker costs only time."""
    try:
        import distributed
    except ModuleNotFoundError as error:
        raise UsageError('--scheduler needs Dask: pip install "onnxparity[dask]"') from error
    try:
        client = distributed.Client(address, timeout=min(timeout, _CONNECT_SECONDS), set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {address}: {one_line(error)}") from error

    def result(future: Any) -> Any:
        while True:
            try:
                return future.result(timeout)
            except TimeoutError:
                client.wait_for_workers(1, timeout)

    with client:
        try:
            progress.say("waiting for a worker")
            client.wait_for_workers(1, timeout)
            releases = client.run(version, "onnxparity", on_error="return")
            reached = {worker: found for worker, found in releases.items() if not isinstance(found, OSError)}
            if others := [worker for worker, found in reached.items() if found != version("onnxparity")]:
                raise UsageError(f"install onnxparity {version('onnxparity')} on the worker {others[0]}")
            threads = sum(client.nthreads().values())
            yield Executor(lambda *call: partial(result, client.submit(*call, pure=False)), 4 * threads)
        except TimeoutError as error:
            raise UsageError(f"the scheduler at {address} has had no worker for {timeout:g} s. {_GO_ON}") from error
        except (distributed.KilledWorker, distributed.CancelledError, OSError) as error:
            raise UsageError(f"the cluster at {address} failed: {one_line(error, 200)}. {_GO_ON}") from error
        finally:
            with suppress(Exception):  # whatever is left goes with the worker, or at the next sweep
                client.run(release)
