"""From tools and examples to a bundle."""

import tempfile
from pathlib import Path
from typing import Any

from twogear.engine.errors import ConfigError
from twogear.learning.train.evaluation import figures_of_certificate
from twogear.system1.bundle import known_vectors, prepare_folder, save_bundle
from twogear.system1.data.negatives import BACKGROUND
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.download import DEFAULT_ENCODER, NoGraph
from twogear.system1.encoder.model import (
    Encoder,
    Progress,
    RememberingEncoder,
    encoder_in,
    load_encoder,
    silently,
)
from twogear.system1.train import describe, first_steps
from twogear.system1.trained import TrainedModel

_DEFAULT_IN_TORCH = "sentence-transformers/all-MiniLM-L6-v2"
_PARITY_TEXTS = 32


def train(
    data: TrainingSet,
    out: Path,
    cache: Path,
    *,
    encoder: str | None = None,
    epochs: int = 0,
    progress: Progress = silently,
) -> dict[str, Any]:
    """Writes the bundle, and returns what there is to say of it."""
    prepare_folder(out)
    with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as scratch:
        plain, parity = _encoder(encoder, data, epochs, Path(scratch), cache, progress)
        remembering = RememberingEncoder(plain, known_vectors(out, plain), progress)
        trained = TrainedModel.fit(remembering, data, progress)
        save_bundle(out, encoder or DEFAULT_ENCODER, remembering, data, trained)
    return {
        "model": str(out),
        "version": trained.version,
        "tools": len(data.tools),
        "examples": len(data.examples),
        "calibration_rows": len(data.calibration),
        "encoder": encoder or DEFAULT_ENCODER,
        "precision": plain.precision,
        "parity": parity,
        "max_error": data.max_error,
        **figures_of_certificate(trained.certificate),
        "labels_needed": trained.calls_needed,
        "summary": trained.router(plain, data).explain(),
    }


def _encoder(
    name: str | None, data: TrainingSet, epochs: int, folder: Path, cache: Path, progress: Progress
) -> tuple[Encoder, float | None]:
    """The encoder, and its parity with torch if it had to be exported."""
    need = "Fine-tuning"
    if not epochs:
        try:
            return load_encoder(name, cache), None
        except NoGraph:
            need = f"The encoder {name} has no ONNX file, and exporting one"
    try:
        from twogear.learning.train.export import export
        from twogear.learning.train.finetuning import Pretrained, fine_tune
    except ImportError as error:
        raise ConfigError(
            f"{need} needs {error.name}. In a clone of Twogear, run: pip install '.[train]'"
        ) from None

    model = Pretrained(
        _DEFAULT_IN_TORCH if name in (None, DEFAULT_ENCODER, "all-MiniLM-L6-v2") else str(name)
    )
    tools = sorted(data.tools, key=lambda tool: tool.name)
    rows = [row for row in first_steps(tools, data.examples) if row.label < len(tools)]
    texts = [row.text for row in rows] + [describe(tool) for tool in tools]
    if epochs:
        fine_tune(model, texts, [row.label for row in rows] + list(range(len(tools))), epochs, progress)
    sample = [*texts[:: len(texts) // _PARITY_TEXTS + 1], *BACKGROUND[-4:]]
    (parity,) = (export(model, sample, folder) for _ in progress("Exporting to ONNX", [None]))
    return encoder_in(folder), parity.cosine
