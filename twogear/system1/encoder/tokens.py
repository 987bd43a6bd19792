"""Text to token ids, within the encoder's window."""

from typing import Any

WINDOW = 256
"""The most tokens that are read of one text."""
_MAX_CHARACTERS = 16 * WINDOW
_PUNCTUATION = ".,;:!?'-"
_UNLIKELY = "\U0002a6d6"


class Tokens:
    def __init__(self, vocabulary: str) -> None:
        """Takes the contents of a tokenizer.json."""
        from tokenizers import Tokenizer

        described: Any = Tokenizer.from_str(vocabulary)
        # transformers, in the extra `train`, holds tokenizers below 1.0, whose interface differs.
        self._compiled = hasattr(described, "compile")
        if self._compiled:
            described.padding = described.truncation = None
            self._tokenizer = described.compile()
        else:
            described.no_padding()
            described.no_truncation()
            self._tokenizer = described
        # Some vocabularies put a mark for the start of a word before it.
        self.unknown = frozenset(ids[-2:-1] if len(ids := self._all(_UNLIKELY)) <= 4 else ())
        """The id that stands for any text which the vocabulary lacks."""
        marks = [*_PUNCTUATION, *(f"a{mark}" for mark in _PUNCTUATION)]
        self.silent = frozenset([*self._all(""), *(self._all(mark)[-2:][0] for mark in marks)]) - self.unknown
        """The ids of the start and end markers, and of plain punctuation."""

    def fits(self, text: str) -> bool:
        # No character of these gives more than one token, so most texts need not be tokenized twice.
        if len(text) <= WINDOW // 2 and text.isascii():
            return True
        return len(text) <= _MAX_CHARACTERS and len(self._all(text)) <= WINDOW

    def window(self, text: str) -> list[int]:
        ids = self._all(text)
        return ids[:-1][: WINDOW - 1] + ids[-1:]  # Keeps the end marker.

    def count(self, text: str) -> int:
        return len(self._all(text))

    def pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """The ids of two texts as a cross-encoder reads them, and which text each is of."""
        texts = tuple(text.encode(errors="replace").decode() for text in (first, second))
        encoding = self._tokenizer.encode(texts) if self._compiled else self._tokenizer.encode(*texts)
        return list(encoding.ids), list(encoding.type_ids)

    def _all(self, text: str) -> list[int]:
        # The tokenizer refuses lone surrogates, which JSON can carry.
        return list(self._tokenizer.encode(text[:_MAX_CHARACTERS].encode(errors="replace").decode()).ids)
