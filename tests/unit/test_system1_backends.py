"""The back ends, on the CPU. What a GPU would run is checked here but for its provider and its kernels."""

import numpy as np
import pytest

from tests.support.desk import ROWS, TOOLS
from twogear.engine.errors import ConfigError
from twogear.learning.train.bundles import train
from twogear.settings import read_settings
from twogear.system1.bundle import Bundle
from twogear.system1.data.examples import Example
from twogear.system1.data.toolsfile import tools_from
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder import interface, placement, weights
from twogear.system1.encoder.model import load_encoder
from twogear.system1.encoder.onnx_cpu import OnnxOnCpu
from twogear.system1.encoder.onnx_cuda import OnnxOnCuda
from twogear.system1.encoder.placement import as_calibrated, in_full_precision, place, why_no_gpu
from twogear.system1.encoder.tokens import WINDOW
from twogear.system1.encoder.weights import read_network

CACHE = read_settings().cache
TEXTS = [
    "Where is my order?",
    "Is the teapot sold out?",
    "My card has not come yet, so I cannot pay. " * 9,
    "",
]
without_gpu = pytest.mark.skipif(not why_no_gpu(), reason="needs a machine with no GPU")


@pytest.fixture(scope="module")
def encoder():
    return load_encoder(None, CACHE)


@pytest.fixture(scope="module")
def network(encoder):
    return read_network(encoder.graph.read_bytes(), encoder.depth)


@pytest.fixture(scope="module")
def full(encoder):
    return in_full_precision(encoder)


def least_cosine(ours, theirs):
    lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
    return ((ours * theirs).sum(axis=-1) / lengths).min()


def test_the_fp16_graph_gives_the_encoders_vectors_whatever_its_buffers_held_before(encoder, network, full):
    half = encoder.on(OnnxOnCuda(network, "cpu", "fp16"))
    half.runner.batch_size = len(TEXTS)
    together, alone = half.layers(TEXTS), np.concatenate([half.layers([text]) for text in TEXTS])

    assert least_cosine(together, encoder.layers(TEXTS)) > 0.98
    assert least_cosine(together, full.layers(TEXTS)) > 0.9999
    assert np.abs(together - alone).max() < 1e-3
    assert len({encoder.identity, half.identity, full.identity}) == 3
    assert (half.precision, half.digest) == ("fp16", encoder.identity)


def test_every_token_has_its_own_vector_whatever_the_padding(encoder, network):
    texts = [[101, *range(2000, 2000 + length), 102] for length in (3, 40, 5)]
    padded = OnnxOnCuda(network, "cpu", "fp32")
    found, own = padded.read(texts), OnnxOnCpu(encoder.graph.read_bytes()).read(texts)
    padded.read([text[::-1] for text in texts])

    assert list(map(len, found.tokens)) == list(map(len, own.tokens)) == [5, 42, 7]
    assert least_cosine(np.concatenate(found.tokens), np.concatenate(own.tokens)) > 0.9


def test_a_short_text_is_not_padded_to_the_length_of_a_long_one():
    found = list(interface.buckets([[1] * 5, [1] * 200, [1] * 7, *[[1] * 12] * 65]))
    assert [shape for shape, _ in found] == [(2, 8), (1, 256), (64, 16), (1, 16)]
    assert sorted(index for _, members in found for index in members) == list(range(68))


@pytest.mark.parametrize(
    "lengths", [[2], [16], [2] * 200, [WINDOW] * 9, [WINDOW] * 4 + [1], list(range(1, 90))]
)
def test_packs_hold_every_text_once_and_leave_no_token_outside_a_text(lengths):
    texts, unpacked = [[index + 1] * length for index, length in enumerate(lengths)], []
    for members in interface.packs(texts):
        pack = interface.Pack(interface.rounded_up(sum(map(len, members)), interface.PACK_SIZES))
        ids, positions, owners, starts = np.split(pack.numbers(members), pack.ends[:-1])
        assert (starts[0], starts[-1]) == (0, pack.size)
        assert 0 <= np.diff(starts).min() <= np.diff(starts).max() <= WINDOW
        assert positions.tolist() == [at for length in np.diff(starts) for at in range(length)]
        unpacked += [ids[owners == index].tolist() for index in range(len(members))]
    assert unpacked == texts


@without_gpu
@pytest.mark.parametrize("has_driver", [False, True])
def test_cuda_is_refused_where_it_is_not_really_in_use(encoder, monkeypatch, has_driver):
    if has_driver:  # Then it is ONNX Runtime that finds no CUDA, and it would go on without.
        monkeypatch.setattr(placement, "why_no_gpu", lambda: None)
    with pytest.raises(ConfigError, match=r"cannot run on CUDA.*--device cpu") as raised:
        place(encoder, "cuda", "onnx")
    assert "CPU EP" not in str(raised.value)


@without_gpu
def test_auto_says_what_it_chose_and_why(encoder):
    placed, where = place(encoder, "auto", "onnx")
    assert placed is encoder
    assert where == f"Its encoder runs on the CPU, in int8 with ONNX Runtime, since {why_no_gpu()}."


def test_a_back_end_that_cannot_be_had_names_the_remedy(encoder, monkeypatch):
    monkeypatch.setattr(placement, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"\.\[train\]"):
        place(encoder, "cpu", "torch")


def test_a_back_end_that_computes_something_else_is_refused(encoder, network, monkeypatch):
    misread = type(network)(**vars(network) | {"head_size": 64})
    monkeypatch.setattr(weights, "read_network", lambda *_: misread)
    with pytest.raises(ConfigError, match="not the encoder's own"):
        in_full_precision(encoder)


@without_gpu
@pytest.mark.parametrize("backend", ["onnx", "tensorrt"])
def test_a_gpus_model_is_replayed_on_the_nearest_back_end_but_does_not_act_there(encoder, full, backend):
    identity = f"{encoder.digest}:{backend}-cuda-fp16"
    assert as_calibrated(encoder, identity, or_nearest=True).identity == full.identity
    with pytest.raises(ConfigError, match="calibrated with ONNX Runtime on cuda"):
        as_calibrated(encoder, identity, or_nearest=False)


def test_a_bundle_is_calibrated_anew_on_another_back_end(tmp_path, full):
    train(TrainingSet(tools_from(TOOLS, "tools"), [Example(**row) for row in ROWS]), tmp_path, CACHE)
    bundle = Bundle.load(tmp_path)
    own, moved = bundle.router(bundle.training_set, None), bundle.router(bundle.training_set, None, full)

    assert (own.precision, moved.precision, moved.stale) == ("int8", "fp32", None)
    assert moved.version == bundle.training_set.version(full) != own.version


def test_torch_gives_the_same_vectors_and_none_depends_on_its_batch_mates(encoder, full):
    pytest.importorskip("torch")
    placed, where = place(encoder, "cpu", "torch")
    assert where == "Its encoder runs on the CPU, in fp32 with torch."
    assert np.abs(placed.layers(TEXTS) - full.layers(TEXTS)).max() < 1e-5
    assert np.array_equal(placed.layers(TEXTS)[1], placed.layers(TEXTS[1:2])[0])


@without_gpu
def test_torch_without_cuda_is_refused_on_cuda(encoder, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(placement, "why_no_gpu", lambda: None)
    with pytest.raises(ConfigError, match="cannot use CUDA"):
        place(encoder, "cuda", "torch")


def test_modernbert_in_torch_and_onnx_gives_what_transformers_does_for_each_text_alone():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from benchmarks.gpu import network_of
    from twogear.system1.encoder.torch_packed import PackedPass, Weights, reading_of

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 96, "num_hidden_layers": 4}
    model = transformers.ModernBertModel(transformers.ModernBertConfig(**sizes)).eval()
    with torch.no_grad():
        for weight in model.parameters():  # Large enough that attention's reach and positions matter.
            weight.add_(0.15 * torch.randn_like(weight))
        texts = [torch.randint(1000, 9000, (length,)).tolist() for length in (3, 150, 20)]
        outputs = [model(torch.tensor([text]), output_hidden_states=True) for text in texts]
    expected = np.array([[o.last_hidden_state[0].sum(0), o.hidden_states[2][0].sum(0)] for o in outputs])
    network, pack = network_of(model), interface.Pack(256)
    packed = PackedPass(Weights(network, "cpu", torch.float32), pack, torch.from_numpy(pack.numbers(texts)))

    tokens = torch.cat([output.last_hidden_state[0] for output in outputs]).numpy()
    for reading in (reading_of(texts, *packed.run()), OnnxOnCuda(network, "cpu", "fp32").read(texts)):
        assert least_cosine(reading.pooled, expected) > 0.99999
        assert least_cosine(np.concatenate(reading.tokens), tokens) > 0.9999
        assert list(map(len, reading.tokens)) == list(map(len, texts))
