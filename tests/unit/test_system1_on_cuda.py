"""The back ends on a real GPU. These need no service, so `pytest --noconftest` runs them too."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from twogear.settings import read_settings
from twogear.system1.encoder.model import load_encoder
from twogear.system1.encoder.placement import backend_for, in_full_precision, place, why_no_gpu
from twogear.system1.encoder.tokens import WINDOW

pytestmark = pytest.mark.skipif(bool(why_no_gpu()), reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def plain():
    return load_encoder(None, read_settings().cache)


@pytest.fixture(scope="module", params=["onnx", "torch"])
def backend(request):
    if request.param == "torch":
        pytest.importorskip("torch")
    return request.param


@pytest.fixture(scope="module")
def placed(plain, backend):
    return place(plain, "cuda", backend)[0]


def texts_of(lengths):
    chance = random.Random(len(lengths))
    return [[101, *(chance.randrange(2000, 9000) for _ in range(length - 2)), 102] for length in lengths]


def assert_alike(found, exact):
    assert list(map(len, found.tokens)) == list(map(len, exact.tokens))
    pairs = (found.pooled, exact.pooled), (np.concatenate(found.tokens), np.concatenate(exact.tokens))
    for ours, theirs in pairs:
        assert (np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).max() < 0.02


@pytest.mark.parametrize(
    "lengths",
    [[2], [16], [17], [WINDOW], [2] * 200, [32] * 64, [WINDOW] * 9, [WINDOW] * 4 + [2], list(range(2, 90))],
    ids=lambda lengths: f"{len(lengths)}x{max(lengths)}",
)
def test_each_text_and_token_gets_the_vector_that_the_cpu_computes_in_fp32(plain, placed, lengths):
    texts = texts_of(lengths)
    found = placed.runner.read(texts)
    placed.runner.read([text[::-1] for text in texts])  # It uses the same buffers.

    assert_alike(found, in_full_precision(plain).runner.read(texts))


def test_threads_get_their_own_answers_to_the_bit_while_another_encoder_starts(plain, placed, backend):
    batches = [texts_of([3 + 7 * index % 60] * (1 + index)) for index in range(24)]
    alone = [placed.runner.read(batch).pooled for batch in batches]

    with ThreadPoolExecutor(5) as threads:
        starting, rounds = threads.submit(place, plain, "cuda", backend), 0
        while not rounds or not starting.done():
            at_once, rounds = threads.map(placed.runner.read, batches), rounds + 1
            assert all(np.array_equal(ours.pooled, own) for ours, own in zip(at_once, alone, strict=True))

    assert_alike(starting.result()[0].runner.read(batches[5]), placed.runner.read(batches[5]))


def test_modernberts_attention_has_the_reach_and_positions_that_it_has_on_the_cpu(backend):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from benchmarks.gpu import network_of

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 96, "num_hidden_layers": 4}
    model = transformers.ModernBertModel(transformers.ModernBertConfig(**sizes))
    with torch.no_grad():
        for weight in model.parameters():  # Large enough that attention's reach and positions matter.
            weight.add_(0.15 * torch.randn_like(weight))
    network, texts = network_of(model), texts_of([3, 150, 20, WINDOW])

    found = backend_for(network, backend, "cuda", "fp16").read(texts)
    assert_alike(found, backend_for(network, "onnx", "cpu", "fp32").read(texts))
