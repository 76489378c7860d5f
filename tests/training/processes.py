"""Commands in processes of their own. They fork from one server, so torch is imported only once."""

import multiprocessing
import os
import signal
import socket
import sys
from contextlib import contextmanager, suppress

import torch

import scatr.cli
from tests.training.tiny import RECIPE

PATIENCE = 240  # seconds, after which a process is taken to hang

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch._dynamo", __name__])


def train_command(data, folder, *overrides):
    return ["train", RECIPE, "--data", data, "--out", folder, "--device=cpu", *overrides]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(words, log, ranks=1, prepare=None):
    """Yield the processes of `scatr WORDS`. Each first calls `prepare()`, and writes its errors to `log`."""
    shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared["GLOO_SOCKET_IFNAME"] = "lo"
    log.write_text("")
    processes = [
        _context.Process(target=_main, args=(words, log, {**shared, "RANK": rank}, prepare))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any loader workers that it left
            process.kill()
            process.join()


def exit_codes(processes):
    for process in processes:
        process.join(PATIENCE)
    return [process.exitcode for process in processes]


def finish(words, log, ranks=1, prepare=None, status=0):
    """Run a command to its end -> what it wrote to stderr."""
    with started(words, log, ranks, prepare) as processes:
        assert exit_codes(processes) == [status] * ranks, log.read_text()
    return log.read_text()


def _main(words, log, environment, prepare):
    os.setsid()  # a group of its own, as a shell gives a command
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    sys.argv = ["scatr", *map(str, words)]
    scatr.cli.main()
