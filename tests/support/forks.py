"""Real processes that start in milliseconds: they are forked from one that has done the slow imports."""

import atexit
import multiprocessing.connection
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "pytest",
        "onnx",
        "openai.resources",
        "twogear.cli.main",
        "twogear.api.app",
        "twogear.worker.jobs",
        __name__,
    ]
)


class ForkedCommand:
    """The `twogear` command, with the parts of `Popen` that tests use."""

    def __init__(self, words, folder, environment, stderr=subprocess.PIPE, mode="r"):
        pipes = {
            number: PROCESSES.Pipe(duplex=False) for number in ([1, 2] if stderr == subprocess.PIPE else [1])
        }
        ends = {number: writer for number, (_, writer) in pipes.items()}
        if stderr == subprocess.STDOUT:
            ends[2] = ends[1]
        elif stderr != subprocess.PIPE:
            ends[2] = multiprocessing.connection.Connection(
                os.dup(stderr.fileno() if stderr else 2), readable=False
            )
        self._process = PROCESSES.Process(target=_run, args=(words, folder, dict(environment), ends))
        self._process.start()
        self.pid, self.args = self._process.pid, words
        readers = {number: os.fdopen(os.dup(reader.fileno()), mode) for number, (reader, _) in pipes.items()}
        self.stdout, self.stderr = readers[1], readers.get(2)
        for end in (*ends.values(), *(reader for reader, _ in pipes.values())):
            end.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self):
        with ThreadPoolExecutor(1) as reader:
            err = self.stderr and reader.submit(self.stderr.read)
            try:
                out = self.stdout.read()
                self.wait()
            finally:
                self.kill()  # If the test has timed out.
        return out, err and err.result()

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(words, folder, environment, ends):
    from twogear.cli.main import main

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, end in ends.items():
        os.dup2(end.fileno(), number)
    for end in ends.values():
        end.close()
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["twogear", *words]
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # A forked process leaves these out.
