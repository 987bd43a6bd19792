"""The `twogear` command, run as a user runs it."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from tests.support.forks import ForkedCommand
from tests.support.world import until

_READ_BY_THE_INTERPRETER = ("PYTHON", "LC_", "LANG", "TZ")


class Shell:
    """Commands are forked, unless `fresh` asks for a new interpreter, which takes seconds of imports."""

    def __init__(self, folder, *, fresh=False, **environment):
        self.fresh = fresh
        self.folder, self.home = folder, folder / "home"
        self.environment = os.environ | {"TWOGEAR_HOME": str(self.home), "SHOP_DB": str(folder / "shop.db")}
        self.environment |= environment

    def start(self, *words, **options):
        changed = [name for name, _ in self.environment.items() ^ os.environ.items()]
        fresh = self.fresh or any(name.startswith(_READ_BY_THE_INTERPRETER) for name in changed)
        if not fresh and options in ({}, {"stderr": None}, {"stderr": subprocess.STDOUT}):
            return ForkedCommand(list(map(str, words)), self.folder, self.environment, **options)
        command = [sys.executable, "-m", "twogear", *map(str, words)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            command, cwd=self.folder, env=self.environment, text=True, **streams | options
        )

    def run(self, *words, code=0):
        process = self.start(*words)
        out, err = process.communicate()
        assert process.returncode == code, out + err
        assert "Traceback" not in err
        return out, err

    def json(self, *words, code=0):
        return json.loads(self.run(*words, "--json", code=code)[0])

    @contextmanager
    def background(self, *words):
        """A server, once it has said that it is ready. It must stop cleanly unless the test killed it."""
        process = self.start(*words, "--json", stderr=None)
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.terminate()
            assert process.wait() in (0, -9)

    def servers(self):
        """The live processes that run from this home."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if str(self.home) in " ".join(process.cmdline()) or process.cwd().startswith(str(self.home)):
                    found.append(process)
        return found

    def wait_for(self, job_id, status):
        return until(lambda: (job := self.json("show", job_id))["status"] == status and job)
