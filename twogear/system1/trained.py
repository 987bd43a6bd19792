"""Everything that System 1 has learned, and the cache that spares a start-up the fit."""

import json
import logging
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from twogear.engine.spec.catalog import Tool
from twogear.system1.data.examples import Example
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import Encoder, Progress, RememberingEncoder, silently
from twogear.system1.heads.classifier import ToolClassifier
from twogear.system1.heads.training import Heads
from twogear.system1.router import Router
from twogear.system1.tensors import Arrays, pack, unpack
from twogear.system1.train import fit_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    version: str
    model: ToolClassifier
    skills: Heads

    @classmethod
    def fit(cls, encoder: RememberingEncoder, lessons: TrainingSet, progress: Progress = silently) -> Self:
        model = fit_model(encoder, lessons, progress)
        skills = Heads.fit(encoder, lessons.tools, lessons.examples, lessons.max_error)
        return cls(lessons.version(encoder), model, skills)

    @classmethod
    def cached(cls, encoder: RememberingEncoder, lessons: TrainingSet, cache: Path | None) -> Self:
        if cache is None:
            return cls.fit(encoder, lessons)
        path = cache / "heads" / f"{lessons.version(encoder)}.safetensors"
        with suppress(OSError, ValueError, KeyError, TypeError):
            arrays, metadata = unpack(path.read_bytes())
            return cls.from_parts(json.loads(metadata["facts"]), arrays)
        fitted = cls.fit(encoder, lessons)
        facts, arrays = fitted.to_parts()
        try:
            _write_whole(path, pack(arrays, {"facts": json.dumps(facts)}))
        except OSError as error:
            log.warning("System 1 will be fitted again at the next start: %s", error)
        return fitted

    def router(self, encoder: Encoder, lessons: TrainingSet, stale: str | None = None) -> Router:
        return Router(
            encoder,
            lessons.tools,
            self.model,
            self.skills,
            version=self.version,
            max_error=lessons.max_error,
            stale=stale,
        )

    def to_parts(self) -> tuple[dict[str, Any], Arrays]:
        parts = {"model": self.model.to_parts(), "skills": self.skills.to_parts()}
        facts = {"version": self.version} | {part: own for part, (own, _) in parts.items()}
        return facts, {f"{part}.{key}": own[key] for part, (_, own) in parts.items() for key in own}

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: Arrays) -> Self:
        def own(part: str) -> Arrays:
            return {key.removeprefix(part): array for key, array in arrays.items() if key.startswith(part)}

        model = ToolClassifier.from_parts(facts["model"], own("model."))
        return cls(facts["version"], model, Heads.from_parts(facts["skills"], own("skills.")))


def fit_router(
    encoder: Encoder,
    tools: Sequence[Tool],
    examples: Sequence[Example],
    *,
    max_error: float = 0.05,
    out_of_scope: float | None = None,
    cache: Path | None = None,
) -> Router:
    lessons = TrainingSet(tools, examples, max_error, out_of_scope)
    return TrainedModel.cached(RememberingEncoder(encoder), lessons, cache).router(encoder, lessons)


def _write_whole(path: Path, data: bytes) -> None:
    """Readers see the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
