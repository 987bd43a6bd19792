"""A Hugging Face encoder in torch, read the way that System 1 reads it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from twogear.engine.errors import ConfigError
from twogear.system1.tokens import Tokens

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
