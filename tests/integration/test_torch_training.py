"""Fine-tuning and export. These need the extra `train`, and download each model that they name."""

import sys

import numpy as np
import pytest

import twogear
from tests.support.desk import ROWS, TOOLS
from twogear.engine.errors import ConfigError
from twogear.learning.train.bundles import train
from twogear.settings import read_settings
from twogear.system1.bundle import Bundle
from twogear.system1.data.examples import Example
from twogear.system1.data.toolsfile import tools_from
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import load_encoder

CACHE = read_settings().cache
LESSONS = TrainingSet(tools_from(TOOLS, "tools"), [Example(**row) for row in ROWS])


def test_without_torch_fine_tuning_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "twogear.learning.train.export", raising=False)
    with pytest.raises(ConfigError, match=r"\.\[train\]"):
        train(LESSONS, tmp_path, CACHE, epochs=1)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "request_"),
    [
        ("answerdotai/ModernBERT-base", "Are you open on Wednesday?"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "Haben Sie am Mittwoch geöffnet?"),
    ],
)
def test_a_hugging_face_encoder_is_tuned_and_exported_to_a_bundle_that_routes(tmp_path, name, request_):
    pytest.importorskip("torch")
    report = train(LESSONS, tmp_path, CACHE, encoder=name, epochs=2)
    assert report["parity"] >= 0.97 and report["calibration_rows"] == len(ROWS) // 4
    assert twogear.System1.load(tmp_path).decide(request_).candidates[0].tool == "opening_hours"


def test_fine_tuning_draws_a_tools_examples_together_and_writes_real_safetensors(tmp_path):
    pytest.importorskip("torch")
    from safetensors.numpy import load_file

    train(LESSONS, tmp_path, CACHE, epochs=4)
    bundle, unseen = Bundle.load(tmp_path), ["Any sofas left?", "Is the teapot sold out?", "Stock of vases"]
    before, after = (encoder.encode(unseen) for encoder in (load_encoder(None, CACHE), bundle.encoder))
    assert (after @ after.T).mean() > (before @ before.T).mean() + 0.02
    assert np.array_equal(
        load_file(tmp_path / "heads.safetensors")["model.weights"], bundle.trained.model.head.weights
    )


def test_an_export_that_changes_the_vectors_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from twogear.learning.train import export
    from twogear.learning.train.finetuning import Pretrained

    forward = export._Layers.forward
    monkeypatch.setattr(export._Layers, "forward", lambda self, ids, mask: forward(self, ids + 1, mask))
    with pytest.raises(ConfigError, match="does not give torch's vectors"):
        export.export(Pretrained("sentence-transformers/all-MiniLM-L6-v2"), ["Hello"], tmp_path)
