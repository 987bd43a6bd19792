"""What a lease needs to know about a server."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from twogear.worker.services.process import Process


class Server(ABC):
    name: ClassVar[str]
    setting: ClassVar[str]
    """The variable that names an existing server to use in place of this one."""
    port_count: ClassVar[int]
    stop_signal: ClassVar[int]
    environment: ClassVar[Mapping[str, str]] = {}

    def __init__(self, home: Path) -> None:
        self.folder = home / self.name
        self.log = home / "logs" / f"{self.name}.log"

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def program(self) -> Path | None:
        """The program that would be run. None if it must first be downloaded."""

    @abstractmethod
    def has_data(self) -> bool: ...

    @abstractmethod
    def prepare(self, ports: Sequence[int]) -> list[str]:
        """Gets the program and the data ready, and returns the command that runs the server."""

    @abstractmethod
    def answers(self, process: Process, ports: Sequence[int]) -> bool: ...

    @abstractmethod
    def address(self, ports: Sequence[int]) -> str: ...

    def note_ready(self) -> None:  # noqa: B027
        """Called before anybody is given the address."""

    def clear_remains(self) -> None:  # noqa: B027
        """Removes what a killed server left behind."""
