"""A natural-language-inference model: whether a text bears a statement out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from twogear.engine.errors import ConfigError, Unavailable
from twogear.system1.encoder.download import ONNX_FILES, model_folder
from twogear.system1.encoder.interface import cores
from twogear.system1.encoder.model import digest_of
from twogear.system1.encoder.onnx_cpu import onnx_runtime, session_options
from twogear.system1.encoder.tokens import Tokens
from twogear.system1.heads.calibration import Doubles

_WINDOW = 512
_STATEMENT_CHARACTERS = 400
_REMEDY = (
    "Set system1.entailment to an NLI model, by name or folder, that has config.json, tokenizer.json "
    "and model.onnx or model_quantized.onnx."
)


class Entailment:
    """On the CPU. Safe to share between threads."""

    def __init__(self, graph: Path, tokenizer: Path, label: int) -> None:
        """`label` is the place of "entailment" among the model's outputs."""
        self._tokens, self._label = Tokens(tokenizer.read_text(encoding="utf-8")), label
        options = session_options(max(1, min(4, cores() // 2)))
        self._session = onnx_runtime().InferenceSession(
            graph.read_bytes(), options, providers=["CPUExecutionProvider"]
        )
        self._inputs = [entry.name for entry in self._session.get_inputs()]

    def log_odds(self, pairs: Sequence[tuple[str, str]]) -> Doubles:
        """For each text and statement, that the statement follows."""
        logits = np.array([self._logits(*pair) for pair in pairs], dtype=np.float64)
        others = np.logaddexp.reduce(np.delete(logits, self._label, axis=1), axis=1)
        return np.asarray(logits[:, self._label] - others)

    def _logits(self, text: str, statement: str) -> Doubles:
        statement = statement[:_STATEMENT_CHARACTERS]
        # Its tokenizer is not the encoder's, so a passage may still be too long.
        while len((encoded := self._tokens.pair(text, statement))[0]) > _WINDOW:
            text, statement = text[: len(text) * 3 // 4], statement[: len(statement) * 3 // 4]
        ids, types = (np.array([part], dtype=np.int64) for part in encoded)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": types}
        logits: Doubles = self._session.run(None, {name: feed[name] for name in self._inputs})[0][0]
        return logits


@dataclass(frozen=True)
class EntailmentFiles:
    graph: Path
    tokenizer: Path
    digest: str
    label: int

    @classmethod
    def find(cls, name_or_folder: str, cache: Path) -> Self:
        """Downloads it if need be, and makes sure that it runs."""
        try:
            folder = model_folder(name_or_folder, cache / "entailment", also=["config.json"])
        except ConfigError:
            raise ConfigError(
                f"The entailment model {name_or_folder!r} is not a folder, "
                f"and the hub has no ONNX file of it. {_REMEDY}"
            ) from None
        except Unavailable as error:  # Its remedy is for the key that names an encoder.
            raise Unavailable(str(error).replace("system1.encoder", "system1.entailment")) from None
        graph = next(
            (folder / file for file in ONNX_FILES if (folder / file).is_file()), folder / "model.onnx"
        )
        tokenizer = folder / "tokenizer.json"
        try:
            names = json.loads((folder / "config.json").read_bytes()).get("id2label", {})
            labels = [int(place) for place, name in names.items() if name.lower() == "entailment"]
            if not labels:
                raise ValueError("`id2label` in its config.json has no `entailment`")
            if Entailment(graph, tokenizer, labels[0]).log_odds([("It rains.", "It is wet.")]).shape != (1,):
                raise ValueError("it does not give one score for each label")
        except Exception as error:  # The libraries' errors share no narrower base.
            cause = " ".join(str(error).split())[:200]
            raise ConfigError(f"{folder} is not an entailment model ({cause}). {_REMEDY}") from None
        return cls(graph, tokenizer, digest_of(graph.read_bytes(), tokenizer.read_bytes()), labels[0])

    def load(self) -> Entailment:
        return Entailment(self.graph, self.tokenizer, self.label)
