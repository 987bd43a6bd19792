"""From a torch encoder to an ONNX folder, checked to give the same vectors."""

import logging
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch

from twogear.engine.errors import ConfigError
from twogear.learning.train.finetuning import Pretrained, Tensor
from twogear.system1.encoder.model import MIDDLE_OUTPUT, Encoder
from twogear.system1.encoder.tokens import WINDOW

_SAME_IN_FP32 = 0.9999
_SAME_IN_INT8 = 0.97
# A graph that froze the length of its sample would fail on these.
_EXTREMES = ("a", "word " * WINDOW)


@dataclass(frozen=True)
class Parity:
    precision: str
    cosine: float
    """The lowest, over the texts, between torch's vector and ONNX Runtime's."""


class _Layers(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.network(input_ids=input_ids, attention_mask=attention_mask, output_hidden_states=True)
        return output.last_hidden_state, output.hidden_states[len(output.hidden_states) // 2]


def export(model: Pretrained, texts: Sequence[str], folder: Path) -> Parity:
    """Writes an encoder folder, in int8 where that keeps the vectors of `texts` and else in fp32."""
    model.network.cpu().eval()
    real, texts = len(texts), [*texts, *_EXTREMES]
    with torch.no_grad():
        expected = torch.cat([model.vectors([text]) for text in texts]).numpy()
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(model.vocabulary, encoding="utf-8")

    def cosine(graph: Path, count: int) -> float:
        return float((Encoder(graph, tokenizer).encode(texts[:count]) * expected[:count]).sum(axis=1).min())

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        full, small = Path(scratch) / "model.onnx", Path(scratch) / "model_quantized.onnx"
        _write_graph(model, full)
        if not (exact := cosine(full, len(texts))) >= _SAME_IN_FP32:
            raise ConfigError(
                f"The exported encoder does not give torch's vectors (cosine {exact:.5f}, where "
                f"{_SAME_IN_FP32} is needed). Update torch and transformers, or choose another encoder."
            )
        for spare_outliers in (False, True):
            _quantize(full, small, spare_outliers)
            if (rounded := cosine(small, real)) >= _SAME_IN_INT8:
                small.rename(folder / small.name)
                return Parity("int8", rounded)
        full.rename(folder / full.name)
        return Parity("fp32", exact)


def _write_graph(model: Pretrained, path: Path) -> None:
    ids = torch.tensor([model.tokens.window("Where is the order that I placed last week?")] * 2)
    shape = {0: "batch", 1: "tokens"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _Layers(model.network).eval(),
                (ids, torch.ones_like(ids)),
                path,
                input_names=["input_ids", "attention_mask"],
                output_names=["last_hidden_state", MIDDLE_OUTPUT],
                dynamic_shapes=(shape, shape),
                external_data=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise ConfigError(f"torch cannot export this encoder ({cause}). Choose another one.") from None


def _quantize(full: Path, small: Path, spare_outliers: bool) -> None:
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(full)
    del model.graph.value_info[:]  # The quantizer infers shapes again, and trips over the exporter's.
    shapes = {weight.name: list(weight.dims) for weight in model.graph.initializer}
    # What enters a feed-forward block's narrowing layer has outliers, which one int8 scale cannot span.
    narrowing = [
        node.name
        for node in model.graph.node
        if node.op_type == "MatMul" and len(dims := shapes.get(node.input[1], [])) == 2 and dims[0] > dims[1]
    ]
    logging.disable(logging.WARNING)  # It gives advice through the root logger.
    try:
        quantize_dynamic(
            model,
            small,
            op_types_to_quantize=["MatMul", "Gather"],
            per_channel=True,
            nodes_to_exclude=narrowing if spare_outliers else [],
        )
    finally:
        logging.disable(logging.NOTSET)
