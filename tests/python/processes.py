"""Other processes for tests. They fork from one that has imported torch, which takes seconds."""

import contextlib
import datetime
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

PATIENCE = 200
"""Seconds after which something is taken to hang."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch.distributed.fsdp", "transformers.models.llama.modeling_llama", "pytest", "shardwire"]
)


def _serve(connection):
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((function(*arguments), None))
        except BaseException:
            connection.send((None, traceback.format_exc()))


class Process:
    """Runs top-level functions of the test modules, one after another."""

    def __init__(self):
        self.connection, far_end = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(far_end,), daemon=True)
        self._process.start()
        far_end.close()
        self.pid = self._process.pid

    def start(self, function, *arguments):
        self.connection.send((function, arguments))

    def result(self):
        assert self.connection.poll(PATIENCE), "the process hangs"
        value, failure = self.connection.recv()
        assert failure is None, failure
        return value

    def call(self, function, *arguments):
        self.start(function, *arguments)
        return self.result()

    def close(self):
        self._process.kill()
        self._process.join()
        self.connection.close()


def results_of(processes):
    """Fails with the first process that does, since the others may then wait for ever."""
    pending = {process.connection: process for process in processes}
    results = {}
    while pending:
        ready = wait(list(pending), PATIENCE)
        assert ready, "the processes hang"
        for process in map(pending.pop, ready):
            results[process] = process.result()
    return [results[process] for process in processes]


def _join_group(rank, size, folder):
    timeout = datetime.timedelta(seconds=PATIENCE)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)


class Ranks:
    """Four ranks of one gloo job. They live on from test to test, unless one fails."""

    SIZE = 4

    def __init__(self):
        self._processes = []
        self._stack = contextlib.ExitStack()

    def _launch(self):
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        for rank in range(self.SIZE):
            self._processes.append(self._stack.enter_context(contextlib.closing(Process())))
            self._processes[-1].start(_join_group, rank, self.SIZE, folder)
        results_of(self._processes)

    def run(self, function, *arguments):
        """Calls the function on every rank, and returns the results in rank order."""
        try:
            if not self._processes:
                self._launch()
            for process in self._processes:
                process.start(function, *arguments)
            return results_of(self._processes)
        except BaseException:
            self.close()
            raise

    def close(self):
        self._stack.close()
        self._processes = []


def run_script(source, **environment):
    """Runs a new interpreter, which must exit with 0 and print no error. Returns its output."""
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
