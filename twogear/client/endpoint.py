"""Where a client's requests go: a named server, a running `dev`, or a stack that it starts."""

import atexit
import os
import re
import secrets
import sys
import threading
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from twogear.agentfile import finding
from twogear.engine.errors import ConfigError, TwogearError
from twogear.engine.spec.agent import PolicySpec
from twogear.engine.spec.fields import NAME_PATTERN
from twogear.faults import log
from twogear.settings import Settings

if TYPE_CHECKING:
    from twogear.agent import Agent
    from twogear.launch.home import Home
    from twogear.launch.stack import LocalStack


class Endpoint:
    def __init__(self, settings: Settings, agent: "Agent | str | os.PathLike[str] | None") -> None:
        self._settings = settings
        self._agent: Agent | None = None
        self._path: Path | None = None
        if isinstance(agent, str | os.PathLike):
            self._path = Path(agent)
        elif agent is not None:
            self._agent = agent
        elif finding.in_current_folder():
            self._path = Path()
        self._dev = None if settings.url else self._home.running_dev()
        self._stack: LocalStack | None = None
        self._starting = threading.RLock()

    @cached_property
    def _home(self) -> "Home":
        if find_spec("fcntl") is None:
            raise ConfigError(
                f"The local stack cannot run on {sys.platform}. Set TWOGEAR_URL and TWOGEAR_API_KEY to use a "
                "server, or run this under WSL."
            )
        from twogear.launch.home import Home

        return Home(self._settings.home)

    @property
    def is_transient(self) -> bool:
        """Whether nothing is known to work on jobs but what this client starts."""
        return not (self._settings.url or self._settings.database_url or self._dev)

    def is_served(self, agent: str) -> bool:
        """Whether this agent's jobs go on by themselves once the client has closed."""
        return bool(self._settings.url or (self._dev and self._dev.agent == agent))

    def address(self) -> tuple[str, str | None]:
        """The URL and the key."""
        if self._settings.url:
            return self._settings.url, self._settings.api_key
        if self._dev:
            return self._dev.url, self._settings.api_key or self._dev.api_key
        stack = self._stack or self._start(None)
        return stack.url, self._settings.api_key or stack.key

    def agent_name(self) -> str | None:
        """None leaves the choice to the server."""
        if self._path is None or self._agent:
            return self._agent.name if self._agent else None
        return self._name_in_file

    @cached_property
    def _name_in_file(self) -> str:
        from twogear.agent import read_agent_name

        assert self._path
        if self._settings.url and not self._path.exists() and re.fullmatch(NAME_PATTERN, str(self._path)):
            return str(self._path)  # A server's agent can be named without its file.
        return read_agent_name(self._path)

    def prepare_to_run(self) -> str | None:
        """See that a worker serves the client's agent, and name that agent."""
        if self._settings.url or (self._dev and self._path is None and self._agent is None):
            return self.agent_name()
        if self._dev and self.agent_name() == self._dev.agent:
            self._require_same_file()
            return self._dev.agent
        agent = self._load(self._path or Path())
        self._start(agent)
        return agent.name

    def prepare_to_continue(self, name: str) -> bool:
        """See that a worker serves the agent of an existing job. False if none can be started."""
        if self.is_served(name) or (self._stack and name in self._stack.workers):
            return True
        from twogear.agent import Agent

        remembered = self._home.agent_file(name)
        try:
            if self.agent_name() == name:
                self._start(self._load(self._path or Path()))
            elif remembered:
                self._start(Agent.load(remembered))
            else:
                raise ConfigError(f"The file of the agent {name!r} is not known. Name it with --agent.")
        except TwogearError as error:
            log.warning("The job is stored, and goes on when a worker for %s next runs. %s", name, error)
            return False
        return True

    def read_policy(self, file: Path | None) -> PolicySpec:
        from twogear.agent import read_policy

        if file is None and self._agent:
            return self._agent.spec.policy
        served = self._dev and self._dev.agent_file
        return read_policy(file or self._path or served or ".")

    def close(self) -> None:
        stack, self._stack = self._stack, None
        if stack:
            atexit.unregister(self.close)
            stack.close()

    def _load(self, path: Path) -> "Agent":
        from twogear.agent import Agent

        with self._starting:
            self._agent = self._agent or Agent.load(path)
        return self._agent

    def _require_same_file(self) -> None:
        assert self._dev
        served = Path(self._dev.agent_file or "")
        asked = self._agent.source if self._agent else self._path and self._path.resolve()
        if asked not in (served, served.resolve(), served.parent):
            raise ConfigError(
                f"`twogear dev` serves another agent named {self._dev.agent!r} on this home, from {served}. "
                "Stop it, rename this agent, or set TWOGEAR_HOME."
            )

    def _start(self, agent: "Agent | None") -> "LocalStack":
        from twogear.launch.stack import LocalStack

        with self._starting:
            if self._stack is None:
                stack = LocalStack(self._settings, secrets.token_urlsafe(32))
                try:
                    stack.serve(agent=agent)
                except BaseException:
                    stack.close()
                    raise
                self._stack = stack
                atexit.register(self.close)
            elif agent:
                self._stack.work_for(agent)
            return self._stack
