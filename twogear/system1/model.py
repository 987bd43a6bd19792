"""Everything that is learned from an agent's tools and examples, and its file."""

import json
import os
import uuid
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from twogear.system1.bound import Bound
from twogear.system1.calibration import Calibration
from twogear.system1.head import Choices, Head

_MIN_SIMILARITY = 0.3


def names_a_tool(choices: Choices, tools: int) -> NDArray[np.bool_]:
    return np.asarray((choices.label < tools) & (choices.similarity >= _MIN_SIMILARITY))


@dataclass(frozen=True)
class Model:
    tools: list[str]
    """In the order of the head's classes."""
    measured: list[str]
    """The tools that have examples. The bound says nothing of the others."""
    head: Head
    calibration: Calibration
    bound: Bound

    def save(self, path: Path) -> None:
        """Readers see the whole file or none."""
        facts = {"tools": self.tools, "measured": self.measured}
        text = json.dumps(facts | {"calibration": asdict(self.calibration), "bound": asdict(self.bound)})
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                np.savez(file, facts=text, **asdict(self.head))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """None if the file is absent or damaged."""
        with (
            suppress(OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile),
            path.open("rb") as file,
            np.load(file, allow_pickle=False) as arrays,
        ):
            facts = json.loads(str(arrays["facts"]))
            head = Head(arrays["weights"], arrays["vectors"], arrays["labels"])
            calibration, bound = Calibration(**facts["calibration"]), Bound(**facts["bound"])
            return cls(facts["tools"], facts["measured"], head, calibration, bound)
        return None
