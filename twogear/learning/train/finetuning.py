"""Teaching an encoder to tell an agent's tools apart."""

import math
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from twogear.engine.errors import ConfigError
from twogear.system1.encoder.model import Progress
from twogear.system1.encoder.tokens import Tokens

Tensor = Any
"""torch is an extra, so the type checker may not have it."""


class Pretrained:
    def __init__(self, name_or_folder: str) -> None:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        source = str(folder) if (folder := Path(name_or_folder).expanduser()).is_dir() else name_or_folder
        try:
            # Neither pickled weights nor a model's own code is ever loaded.
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            self.network = transformers.AutoModel.from_pretrained(
                source,
                use_safetensors=True,
                trust_remote_code=False,
                attn_implementation="eager",
                dtype=torch.float32,
            ).eval()
            self.vocabulary: str = tokenizer.backend_tokenizer.to_str()
        except Exception as error:  # The hub client's and the library's errors share no narrower base.
            raise ConfigError(
                f"Cannot load the encoder {name_or_folder!r} ({' '.join(str(error).split())[:200]}). "
                "Name a Hugging Face encoder, or a folder, that has safetensors weights and a tokenizer."
            ) from None
        self.tokens = Tokens(self.vocabulary)
        self._padding = tokenizer.pad_token_id or 0

    def vectors(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors: the mean of the last layer, as `Encoder` computes them."""
        rows = [torch.tensor(self.tokens.window(text)) for text in texts]
        pad, device = torch.nn.utils.rnn.pad_sequence, self.network.device
        ids = pad(rows, batch_first=True, padding_value=self._padding).to(device)
        mask = pad([torch.ones_like(row) for row in rows], batch_first=True).to(device)
        hidden = self.network(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((hidden * mask[..., None]).sum(dim=1), dim=-1)


_BATCH = 32
_LEARNING_RATE = 5e-5
_SHARPNESS = 16.0


def fine_tune(
    model: Pretrained, texts: Sequence[str], labels: Sequence[int], epochs: int, progress: Progress
) -> None:
    """Pulls each text towards its tool's centre. Labels run from 0, with no gap."""
    torch.manual_seed(0)
    chance, device = random.Random(0), "cuda" if torch.cuda.is_available() else "cpu"
    model.network.to(device)
    targets = torch.tensor(labels, device=device)
    # Starting from the centres, and not from random weights, keeps the first steps from undoing pretraining.
    centres = torch.zeros(max(labels) + 1, model.network.config.hidden_size, device=device)
    with torch.no_grad():
        for batch in progress("Finding each tool's centre", _batches(texts, chance)):
            centres.index_add_(0, targets[batch], model.vectors([texts[row] for row in batch]))
    centres = torch.nn.Parameter(torch.nn.functional.normalize(centres, dim=-1))
    balance = 1 / torch.bincount(targets)

    steps = [batch for _ in range(epochs) for batch in _batches(texts, chance)]
    # Few of the vocabulary's rows are seen, and in a multilingual model they are most of the weights.
    model.network.get_input_embeddings().requires_grad_(False)
    weights = [weight for weight in model.network.parameters() if weight.requires_grad]
    groups = [{"params": weights}, {"params": [centres], "lr": 20 * _LEARNING_RATE}]
    optimizer, warm_up = torch.optim.AdamW(groups, lr=_LEARNING_RATE), math.ceil(len(steps) / 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / len(steps))
    )
    model.network.train()
    for batch in progress("Fine-tuning", steps):
        cosines = (
            model.vectors([texts[row] for row in batch]) @ torch.nn.functional.normalize(centres, dim=-1).T
        )
        torch.nn.functional.cross_entropy(_SHARPNESS * cosines, targets[batch], weight=balance).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.network.eval()


def _batches(texts: Sequence[str], chance: random.Random) -> list[list[int]]:
    """Of about equal length within each, since padding costs as much as text."""
    rows = sorted(range(len(texts)), key=lambda row: len(texts[row]) * chance.uniform(0.75, 1.25))
    batches = [rows[first : first + _BATCH] for first in range(0, len(rows), _BATCH)]
    return chance.sample(batches, len(batches))
