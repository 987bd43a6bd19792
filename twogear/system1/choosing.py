"""Choosing among options that code lists: a playbook's picks and typed questions.

Nothing here is fitted or calibrated, so a choice is always uncertified, and needs a clear lead.
"""

import re
from collections.abc import Sequence

import numpy as np

from twogear.engine.choice import Choice
from twogear.system1.encoder import Encoder

SURE = 0.9
_TEMPERATURE = 0.05
_NAMED_BONUS = 0.15
_RESEMBLANCE = 0.3
# "Not the kettle" resembles the kettle as much as "the kettle" does.
_EXCLUDING = re.compile(
    r"\b(not|except|other|besides|instead of|rather than|both|all|either|neither)\b", re.I
)
_IDENTIFIER = re.compile(r"\w+(?:[-@.]\w+)*")


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in _IDENTIFIER.findall(text.casefold()) if len(word) > 2}


def choose(encoder: Encoder, text: str, options: Sequence[Sequence[str]], *, pick: bool) -> Choice:
    """Each option is one or more wordings. In a pick, naming what only one candidate has counts for it."""
    vectors = encoder.encode([text, *(wording for option in options for wording in option)])
    ends = np.cumsum([len(option) for option in options])[:-1]
    resemblance = np.array(
        [part.max() for part in np.split(vectors[1:] @ vectors[0], ends)], dtype=np.float64
    )
    named = np.zeros(len(options), dtype=bool)
    if pick:
        said, words = _words(text), [_words(" ".join(option)) for option in options]
        for index, own in enumerate(words):
            named[index] = bool(said & own.difference(*words[:index], *words[index + 1 :]))
    weights = np.exp((resemblance + _NAMED_BONUS * named) / _TEMPERATURE)
    probabilities = weights / weights.sum()
    best = int(probabilities.argmax())
    supported = named[best] or resemblance[best] >= _RESEMBLANCE
    contested = pick and (named.sum() > named[best] or bool(_EXCLUDING.search(text)))
    sure = probabilities[best] >= SURE and supported and not contested and encoder.fits(text)
    return Choice(
        best if sure else None,
        round(float(probabilities[best]), 6),
        [round(float(p), 6) for p in probabilities],
    )
