"""Testing your own agent and policy. The names in `__all__` are the public API; all else is private."""

from twogear.testing.rehearsal import Rehearsal, Verdict
from twogear.testing.stack import StackClient, local_stack

__all__ = ["Rehearsal", "StackClient", "Verdict", "local_stack"]
