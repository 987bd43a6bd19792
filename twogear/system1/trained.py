"""Everything that System 1 has learned, and the cache that spares a start-up the fit."""

import json
import logging
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from twogear.engine.spec.catalog import Tool
from twogear.system1.compiler import state_of
from twogear.system1.data.examples import Example
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import Encoder, Progress, RememberingEncoder, silently
from twogear.system1.heads.classifier import ToolClassifier
from twogear.system1.heads.threshold import Certificate
from twogear.system1.heads.training import Heads
from twogear.system1.router import Router
from twogear.system1.tensors import Arrays, pack, prefixed, unpack, unprefixed
from twogear.system1.train import certify_calls, fit_classifier, unseen_calibration

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    version: str
    model: ToolClassifier
    heads: Heads
    certificate: Certificate | None = None
    """From the calibration file."""
    calls_needed: int | None = None
    """What that file lacks for one. None without a file."""

    @classmethod
    def fit(cls, encoder: RememberingEncoder, data: TrainingSet, progress: Progress = silently) -> Self:
        version, data = data.version(encoder), data.masked
        rows = unseen_calibration(data)
        model = fit_classifier(encoder, data, progress)
        trained = cls(version, model, Heads.fit(encoder, data.tools, data.examples))
        if not rows or data.max_error >= 1:
            return trained
        predictions = trained.router(encoder, data).predict([state_of(row) for row in rows])
        certificate, needed = certify_calls(data, rows, predictions)
        return replace(trained, certificate=certificate, calls_needed=needed)

    @classmethod
    def cached(cls, encoder: RememberingEncoder, data: TrainingSet, cache: Path | None) -> Self:
        if cache is None:
            return cls.fit(encoder, data)
        path = cache / "heads" / f"{data.version(encoder)}.safetensors"
        with suppress(OSError, ValueError, KeyError, TypeError):
            return cls.from_bytes(path.read_bytes())
        trained = cls.fit(encoder, data)
        try:
            _write_whole(path, trained.to_bytes())
        except OSError as error:
            log.warning("System 1 will be fitted again at the next start: %s", error)
        return trained

    @classmethod
    def of(cls, router: Router) -> Self:
        return cls(router.version, router.model, router.heads, router.certificate, router.calls_needed)

    def router(self, encoder: Encoder, data: TrainingSet, stale: str | None = None) -> Router:
        return Router(
            encoder,
            data.tools,
            self.model,
            self.heads,
            version=self.version,
            max_error=data.max_error,
            certificate=self.certificate,
            calls_needed=self.calls_needed,
            stale=stale,
        )

    def to_parts(self) -> tuple[dict[str, Any], Arrays]:
        (model, model_arrays), (heads, head_arrays) = self.model.to_parts(), self.heads.to_parts()
        facts = {"version": self.version, "model": model, "skills": heads, "calls_needed": self.calls_needed}
        facts["certificate"] = asdict(self.certificate) if self.certificate else None
        return facts, prefixed("model", model_arrays) | prefixed("skills", head_arrays)

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: Arrays) -> Self:
        """One of release 0.1 has a `bound` from its own examples, which is no certificate."""
        return cls(
            facts["version"],
            ToolClassifier.from_parts(facts["model"], unprefixed("model", arrays)),
            Heads.from_parts(facts["skills"], unprefixed("skills", arrays)),
            Certificate.from_facts(facts["certificate"]) if facts.get("certificate") else None,
            facts.get("calls_needed"),
        )

    def to_bytes(self) -> bytes:
        facts, arrays = self.to_parts()
        return pack(arrays, {"facts": json.dumps(facts)})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises ValueError, KeyError or TypeError if the data is damaged."""
        arrays, metadata = unpack(data)
        return cls.from_parts(json.loads(metadata["facts"]), arrays)


def fit_router(
    encoder: Encoder,
    tools: Sequence[Tool],
    examples: Sequence[Example],
    *,
    calibration: Sequence[Example] = (),
    max_error: float = 0.05,
    out_of_scope: float | None = None,
    cache: Path | None = None,
) -> Router:
    data = TrainingSet(tools, examples, max_error, out_of_scope, calibration)
    return TrainedModel.cached(RememberingEncoder(encoder), data, cache).router(encoder, data)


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
