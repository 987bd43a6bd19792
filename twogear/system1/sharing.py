"""One batcher, and one copy of each encoder, for the API and the workers of a process."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from twogear.system1.batcher import Batcher
from twogear.system1.encoder import Encoder


@dataclass(frozen=True)
class Inference:
    batcher: Batcher = field(default_factory=Batcher)
    encoders: dict[str, Encoder] = field(default_factory=dict)
    """By identity."""


_SHARED: WeakKeyDictionary[object, Inference] = WeakKeyDictionary()


def shared_by(database: object) -> Inference:
    """The parts of a process have their `Database` in common, and the models are freed with it."""
    return _SHARED.setdefault(database, Inference())
