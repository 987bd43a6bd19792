"""Whole jobs, on a real Postgres, Temporal, API and worker that last as long as a test needs them."""

import copy
import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from twogear.agent import Agent
from twogear.client.api import Client
from twogear.launch.stack import LocalStack
from twogear.settings import Settings, read_settings


class StackClient(Client):
    """A client whose answers return once the job has ended or waits again. `local_stack` makes it."""

    def __init__(self, url: str, api_key: str, agent: Agent, held: ExitStack) -> None:
        super().__init__(url, api_key, agent=agent)
        self._url, self._agent, self._held = url, agent, held
        self._client._always_follows = True
        held.callback(self.close)

    def person(
        self, name: str, *, roles: Sequence[str] = (), tenant: str | None = None, scope: str | None = None
    ) -> "StackClient":
        """Somebody else, with a new key."""
        key = self.keys_create(name, roles=roles, tenant=tenant, scope=scope)
        return StackClient(self._url, key, self._agent, self._held)


@contextmanager
def local_stack(agent: "Agent | str | os.PathLike[str]" = ".") -> Iterator[StackClient]:
    """Yields a client that holds every role. The agent's tools, LLM and webhook are called for real."""
    loaded = agent if isinstance(agent, Agent) else Agent.load(agent)
    if "sample" not in loaded.spec.system1.model_fields_set:
        # A test must not depend on which decisions are drawn for the planner to check.
        system1 = loaded.spec.system1.model_copy(update={"sample": 0})
        loaded = copy.copy(loaded)
        loaded.spec = loaded.spec.model_copy(update={"system1": system1})
    with ExitStack() as held:
        home = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="twogear-")))
        # Only these come from the environment, which may also name the services of production.
        kept = read_settings().model_dump(include={"cache", "device", "backend"})
        settings = Settings.model_construct(home=home, **kept)
        stack = held.enter_context(closing(LocalStack(settings, secrets.token_urlsafe(32))))
        stack.serve(agent=loaded)
        yield StackClient(stack.url, stack.key, loaded, held)
