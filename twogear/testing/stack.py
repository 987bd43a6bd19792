"""Whole jobs, on a real Postgres, Temporal, API and worker that last as long as a test needs them."""

import copy
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from twogear.agent import Agent
from twogear.client.api import Client
from twogear.engine.errors import ConfigError
from twogear.engine.spec.fields import Seconds
from twogear.launch.stack import LocalStack
from twogear.settings import Settings, read_settings
from twogear.testing.clock import Clock

_SECONDS: TypeAdapter[float] = TypeAdapter(Seconds)


class StackClient(Client):
    """A client whose answers return once the job has ended or waits again. `local_stack` makes it."""

    def __init__(
        self, url: str, api_key: str, agent: Agent, held: ExitStack, skip: Callable[[float], None]
    ) -> None:
        super().__init__(url, api_key, agent=agent)
        self._url, self._agent, self._held, self._skip = url, agent, held, skip
        self._client._always_follows = True
        held.callback(self.close)

    def person(
        self, name: str, *, roles: Sequence[str] = (), tenant: str | None = None, scope: str | None = None
    ) -> "StackClient":
        """Somebody else, with a new key."""
        key = self.keys_create(name, roles=roles, tenant=tenant, scope=scope)
        return StackClient(self._url, key, self._agent, self._held, self._skip)

    def skip(self, time: str | float | timedelta) -> None:
        """Let this much time pass for every job's waits and approvals: `"3d"`, seconds or a timedelta.

        It returns once each job has ended or waits again.
        """
        try:
            seconds = _SECONDS.validate_python(time.total_seconds() if isinstance(time, timedelta) else time)
        except ValidationError:
            raise ConfigError(f"{time!r} is no length of time. Write it like 90s, 15m, 2h or 3d.") from None
        self._skip(seconds)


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
        clock = Clock(stack._service)
        yield StackClient(
            stack.url, stack.key, loaded, held, lambda seconds: stack._call(clock.skip(seconds))
        )
