"""Teaching an encoder to tell an agent's tools apart."""

import math
import random
from collections.abc import Sequence

import torch

from twogear.learning.pretrained import Pretrained
from twogear.system1.vectors import Progress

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
