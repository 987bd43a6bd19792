"""Choosing among options that code lists: a playbook's picks and typed questions.

Nothing here is fitted or calibrated, so a choice is always uncertified, and needs a clear lead.
"""

import re
from collections.abc import Sequence

import numpy as np

from twogear.schemas.system1 import Choice
from twogear.system1.compiler import MAX_CHARACTERS
from twogear.system1.data.masking import encoder_text
from twogear.system1.encoder.model import Encoder

SURE = 0.9
_TEMPERATURE = 0.05
_NAMED_BONUS = 0.15
_RESEMBLANCE = 0.3
# "Not the kettle" resembles the kettle as much as "the kettle" does.
_NOT_JUST_ONE = re.compile(
    r"\b(?:except|other|else|besides|instead of|rather than|apart from|both|either|neither|everything|"
    r"(?<!after )(?<!at )all(?! over)|not (?:the|my|that|this))\b",
    re.I,
)
_NEGATED = re.compile(r"(?:\bnot|n['’]t|\bnever)\b[^.,;!?]*", re.I)
_NAMES_NOTHING = re.compile(
    r"the|and|but|for|with|from|this|that|what|you|your|our|they|its|are|was|were|has|have|had|does|did|not|too"
)
_IDENTIFIER = re.compile(r"\w+(?:[-@.]\w+)*")


def _words(text: str) -> set[str]:
    found = _IDENTIFIER.findall(text.casefold())
    return {word.removesuffix("s") for word in found if len(word) > 2 and not _NAMES_NOTHING.fullmatch(word)}


def _negated(text: str) -> set[str]:
    return _words(" ".join(_NEGATED.findall(text)))


def _may_exclude(text: str, names: set[str]) -> bool:
    """For example, "the kettle does not work" means the kettle, and "do not refund the kettle" does not."""
    # With no word to look for, any negation may be of this candidate.
    return bool(_NOT_JUST_ONE.search(text) or (names & _negated(text) if names else _NEGATED.search(text)))


def choose(encoder: Encoder, text: str, options: Sequence[Sequence[str]], *, pick: bool) -> Choice:
    """Each option is one or more wordings. A word that only one option has counts for it, and against the rest."""
    whole, text = len(text) <= MAX_CHARACTERS and encoder.fits(text), text[:MAX_CHARACTERS]
    # An id says nothing about a question's answer, but it may be what names a candidate.
    read = text if pick else encoder_text(text)
    wordings = [wording for option in options for wording in option]
    if pick:
        vectors = encoder.encode([read, *wordings])
    else:
        vectors = np.concatenate([encoder.encode([read]), encoder.encode_fixed(wordings)])
    ends = np.cumsum([len(option) for option in options])[:-1]
    resemblance = np.array(
        [part.max() for part in np.split(vectors[1:] @ vectors[0], ends)], dtype=np.float64
    )
    said, words = _words(text), [_words(" ".join(option)) for option in options]
    names = [said & own.difference(*words[:index], *words[index + 1 :]) for index, own in enumerate(words)]
    named = np.array([bool(each) for each in names])
    weights = np.exp((resemblance + _NAMED_BONUS * named) / _TEMPERATURE)
    probabilities = weights / weights.sum()
    best = int(probabilities.argmax())
    supported = named[best] or resemblance[best] >= _RESEMBLANCE
    if pick:
        denied = _may_exclude(text, names[best])
    else:
        # "It is not broken" denies its option. "It does not work" is how its option is worded.
        denied = bool(names[best]) and names[best] <= _negated(text) - _negated(".".join(options[best]))
    sure = probabilities[best] >= SURE and supported and named.sum() == named[best] and not denied and whole
    return Choice(
        best if sure else None,
        round(float(probabilities[best]), 6),
        [round(float(p), 6) for p in probabilities],
    )
