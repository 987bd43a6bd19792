"""Ways to spare a test work or waiting that is not what it tests."""

import hashlib
from datetime import timedelta
from functools import lru_cache

import pytest
from temporalio.worker.workflow_sandbox import SandboxRestrictions

from tests.support.forks import ForkedCommand
from twogear.system1.encoder.onnx_cpu import OnnxOnCpu


class EncoderMemory:
    """The real encoder is loaded once in a process, and runs once on each text."""

    def __enter__(self):
        self.on, self._patch, loaded = True, pytest.MonkeyPatch(), {}
        load, run = OnnxOnCpu.__init__, OnnxOnCpu._run
        remembered = lru_cache(maxsize=5000)(run)

        def load_once(backend, graph):
            key = hashlib.sha256(graph).digest()
            if key not in loaded:
                load(first := object.__new__(OnnxOnCpu), graph)
                loaded[key] = first
            vars(backend).update(vars(loaded[key]), _first=loaded[key])

        def run_once(backend, ids):
            return remembered(backend._first, tuple(ids)) if self.on else run(backend, ids)

        self._patch.setattr(OnnxOnCpu, "__init__", load_once)
        self._patch.setattr(OnnxOnCpu, "_run", run_once)
        return self

    def __exit__(self, *_):
        self._patch.undo()


def set_constants(patch, module, **values):
    """Change a module's time-outs or intervals before a worker starts, even those of a workflow.

    `patch` is a `pytest.MonkeyPatch`.
    """
    # Temporal's sandbox would import a workflow's module anew, and miss the change.
    passed = SandboxRestrictions.default.passthrough_modules | {module.__name__}
    patch.setitem(vars(SandboxRestrictions.default), "passthrough_modules", passed)
    for name, value in values.items():
        patch.setattr(module, name, value)


def quick_recovery(patch):
    """Temporal notices a dead worker within 2 s, and not 5 s or 8 s."""
    from twogear import temporal
    from twogear.activities import boundary

    patch.setattr(boundary, "HEARTBEAT_TIMEOUTS", {"execute": 2.0, "plan": 2.0})
    set_constants(patch, temporal, _WORKFLOW_TASK_TIMEOUT=timedelta(seconds=2))


def quick_chores(patch, longest=0.2):
    """A worker's periodic chores run at least this often, in seconds."""
    from twogear.worker import reconciler

    every = reconciler.every
    patch.setattr(
        reconciler, "every", lambda seconds, *rest, **how: every(min(seconds, longest), *rest, **how)
    )


def forked_cluster(patch):
    """A benchmark's API and workers are forked."""
    from benchmarks.cluster import Cluster

    start_other = Cluster.start_other

    def start(cluster, command, environment):
        if command[1:3] != ["-m", "twogear"]:
            return start_other(cluster, command, environment)
        with (cluster.folder / "log").open("ab") as log:
            cluster._processes.append(ForkedCommand(command[3:], cluster.folder, environment, log, "rb"))
        return cluster._processes[-1]

    patch.setattr(Cluster, "start_other", start)
