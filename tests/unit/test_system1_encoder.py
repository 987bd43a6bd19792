import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest

from twogear.engine.errors import ConfigError
from twogear.settings import read_settings
from twogear.system1.encoder.download import model_folder
from twogear.system1.encoder.model import load_encoder
from twogear.system1.encoder.tokens import WINDOW

CACHE = read_settings().cache
LOAD = """
import sys, pathlib
from twogear.engine.errors import Unavailable
from twogear.system1.encoder.model import load_encoder
try:
    print(load_encoder(None, pathlib.Path(sys.argv[1])).precision, "huggingface_hub" in sys.modules)
except Unavailable as error:
    print(error)
"""


@pytest.fixture(scope="module")
def encoder():
    return load_encoder(None, CACHE)


def load_with_the_hub_down(cache):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "no_proxy": "*"}
        return subprocess.check_output([sys.executable, "-c", LOAD, cache], env=env, text=True)


def test_a_vector_does_not_depend_on_its_batch_mates(encoder):
    alone = encoder.encode(["Where is my order?"])[0]
    together = encoder.encode(["a much longer text " * 20, "Where is my order?", ""])[1]
    assert np.array_equal(alone, together)
    assert np.linalg.norm(alone) == pytest.approx(1, abs=1e-5)


def test_text_past_the_window_is_known_not_to_fit(encoder):
    assert encoder.fits("word " * (WINDOW - 2))
    assert not encoder.fits("word " * (WINDOW - 1))


def test_a_cached_encoder_loads_with_no_hub(encoder):
    assert load_with_the_hub_down(CACHE) == "int8 False\n"


def test_an_unreachable_hub_names_the_remedy_and_leaves_nothing_behind(tmp_path):
    message = load_with_the_hub_down(tmp_path)
    assert "Cannot download" in message and "system1.encoder" in message
    assert not list((tmp_path / "encoders").iterdir())


def test_identity_follows_the_contents_and_not_the_folder(encoder, tmp_path):
    folder = shutil.copytree(model_folder(None, CACHE), tmp_path / "copy")
    assert load_encoder(str(folder), CACHE).identity == encoder.identity
    with (folder / "tokenizer.json").open("a") as file:
        file.write("\n")
    assert load_encoder(str(folder), CACHE).identity != encoder.identity


def test_a_missing_empty_or_damaged_folder_is_explained(tmp_path):
    with pytest.raises(ConfigError, match="neither a folder nor a model name"):
        load_encoder(str(tmp_path / "absent"), CACHE)
    with pytest.raises(ConfigError, match=r"has no model\.onnx"):
        load_encoder(str(tmp_path), CACHE)
    for name in ("model.onnx", "tokenizer.json"):
        (tmp_path / name).write_text("not a model")
    with pytest.raises(ConfigError, match="not a text encoder"):
        load_encoder(str(tmp_path), CACHE)
