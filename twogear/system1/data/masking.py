"""Taking personal data and secrets out of text before a model reads it or a bundle keeps it."""

import hashlib
import re
import unicodedata
from dataclasses import replace
from typing import Any

from twogear.system1.data.examples import Example

_EMAIL = r"(?<![\w.+-])[\w.+-]++@[\w-]+(?:\.[\w-]+)+"
_SECRET = "|".join(
    (
        r"-----BEGIN [A-Z ]+-----[\s\S]*?(?:-----END [A-Z ]+-----|\Z)",
        r"(?<![\w-])(?:[spr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|whsec_|AKIA|AIza)[\w-]{12,}",
        r"(?<![\w-])eyJ[\w-]{6,}\.[\w-]+\.[\w-]*",
        r"(?<=[Bb]earer )[\w.~+/=-]{12,}",
        r"(?<=://)[^\s/:@]+:[^\s/@]+(?=@)",
        r"(?<![\w+/=-])(?=[\w+/=-]*\d)[\w+/=-]{32,}",
    )
)
_SECRET_NAME = r"(?i:pass(?:word|phrase|code|wd)|pwd|secret|token|api[ _-]?key|access[ _-]?key|pin|cvv|cvc)"
# "My password is lost" holds no secret. After a colon or in quotes any word does, else one with a digit or sign.
_NAMED_SECRET = (
    rf"(?<![A-Za-z]){_SECRET_NAME}(?:[\"']?\s?[:=]\s?|(?: is| to)? (?=[\"']|\S*(?:\d|[!@#$%^&*_]\S)))"
    r"(?P<named>\"[^\"\n]+\"|'[^'\n]+'|\S+)"
)
_IBAN = r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3,7}(?: ?\d{1,3})?\b"
_CARD_OR_PHONE = r"(?<![\w.-])(?!\d{4}-\d\d-\d\d\b)\+?\(?\d(?:[ .()-]{0,2}\d){6,18}(?!\w)"
_SENSITIVE = re.compile(
    rf"{_NAMED_SECRET}|(?P<secret>{_SECRET})|(?P<email>{_EMAIL})|(?P<number>{_IBAN}|{_CARD_OR_PHONE})"
)
_MAY_BE_SENSITIVE = re.compile(r"[\d@_-]|pass|pwd|secret|token|key|pin|cv|eyj|akia|aiza|bearer")
"""Every match of the above holds one of these, and this search is many times quicker."""
_STAND_INS = {"named": "#", "secret": "#", "email": "email", "number": "#"}
_IDENTIFIER = re.compile(r"(?<![\w-])#?(?=[\w-]*\d\d|[A-Z]+-\d)[\w-]+", re.ASCII)


def sensitive_spans(text: str) -> list[tuple[int, int, str]]:
    """The start, end and stand-in of each email address, phone or card number and secret."""
    if not _MAY_BE_SENSITIVE.search(text.casefold()):
        return []
    found = ((match, match.lastgroup or "secret") for match in _SENSITIVE.finditer(text))
    return [(*match.span(kind), _STAND_INS[kind]) for match, kind in found]


def mask(text: str) -> str:
    parts, position = [], 0
    for start, end, stand_in in sensitive_spans(text):
        parts += [text[position:start], stand_in]
        position = end
    return "".join([*parts, text[position:]])


def encoder_text(text: str) -> str:
    """Masked, with ids levelled too. Two requests about one order would else look alike, whatever they ask."""
    text = unicodedata.normalize("NFKC", text)
    if _MAY_BE_SENSITIVE.search(text.casefold()):
        text = _IDENTIFIER.sub("#", mask(text))
    return " ".join(text.split())


def masked_row(row: Example) -> Example:
    """Each stand-in has the shape of its value, so patterns and labels still find it. Masking twice changes nothing."""
    masker, state = _Masker(), row.state
    text = masker.of(row.text)
    if state:
        # Nothing is learned from the agent's own words, or from the text of a result.
        events = [
            event.model_copy(
                update={"text": masker.of(event.text) if event.type == "user_message" else None}
                | {"args": masker.of(event.args), "trusted": masker.of(event.trusted)}
            )
            for event in state.recent_events
        ]
        session = state.session_id
        if mask(session) != session:
            session = f"s{hashlib.sha256(session.encode(errors='replace')).hexdigest()[:12]}"
        state = state.model_copy(
            update={"objective": masker.of(state.objective), "recent_events": events, "session_id": session}
            | {"context": masker.of(state.context), "state_summary": ""}
        )
    return replace(row, text=text, state=state, args=masker.of(row.args))


class _Masker:
    """Within one row, the same value gets the same stand-in, and another value another."""

    def __init__(self) -> None:
        self._stand_ins: dict[str, str] = {}

    def of(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {self._text(str(key)): self.of(part, str(key)) for key, part in value.items()}
        if isinstance(value, list):
            return [self.of(part, name) for part in value]
        if type(value) not in (str, int):
            return value
        if name and re.search(rf"(?<![a-z]){_SECRET_NAME}$", name):
            return "#"
        masked = self._stand_ins.get(str(value)) or self._text(str(value))
        return int(masked) if type(value) is int and masked.lstrip("-").isdigit() else masked

    def _text(self, text: str) -> str:
        parts, position = [], 0
        for start, end, kind in sensitive_spans(text):
            # Secrets are not counted: once masked they are all alike, and the count must stay the same.
            value, number = text[start:end], 1 + sum(each != "#" for each in self._stand_ins.values())
            if kind == "email":
                stand_in = f"person{number}@example.com"
            elif re.fullmatch(f"{_IBAN}|{_CARD_OR_PHONE}", value):
                fives = re.sub(r"\d|(?<=..)[A-Z]", "5", value)
                stand_in = f"{fives[:-1]}{number % 10}"
            else:
                stand_in = "#"
            parts += [text[position:start], self._stand_ins.setdefault(value.strip("\"'"), stand_in)]
            position = end
        return "".join([*parts, text[position:]])
