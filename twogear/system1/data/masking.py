"""Taking personal data and secrets out of text before a model reads it or a bundle keeps it."""

import re
import unicodedata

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
_STAND_INS = {"named": "#", "secret": "#", "email": "email", "number": "#"}
_IDENTIFIER = re.compile(r"(?<![\w-])#?(?=[\w-]*\d\d|[A-Z]+-\d)[\w-]+", re.ASCII)


def sensitive_spans(text: str) -> list[tuple[int, int, str]]:
    """The start, end and stand-in of each email address, phone or card number and secret."""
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
    return " ".join(_IDENTIFIER.sub("#", mask(unicodedata.normalize("NFKC", text))).split())
