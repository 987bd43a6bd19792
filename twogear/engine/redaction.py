"""Telling a credential from a setting, and keeping credentials out of text that is stored or shown."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "[hidden]"
PLACEHOLDER = re.compile(r"\[secret:[\w.#-]+\]")
"""What stands for a credential of the agent file, wherever a call is judged, stored or shown."""

_CREDENTIAL_WORD = re.compile(
    r"\w*(?:token|secret|password|passwd|passphrase|apikey|credentials?)"
    r"|key|pass|pw|pin|pat|jwt|auth|authorization|bearer|cookie|dsn|sig|signature"
)
_SETTING_WORD = re.compile(
    r"file|path|dir|sock|url|uri|endpoint|host|id|name|user|type|mode|limit|count|ttl|header|prefix|address"
)
_URL = re.compile(r"://[^\s'\"<>]+|(?<![^\s'\"(=])/[^\s'\"<>]+")
_USER_INFO = re.compile(r"(?<=://)[^/?#]*(?=@)")
_QUERY_VALUE = re.compile(r"([?&#][\w.%\[\]-]{1,64}=)([^&#]+)")
_LONG_RUN = re.compile(r"[A-Za-z0-9_-]{20,}")
_AUTHORIZATION = re.compile(r"\b(Bearer|Basic) +(?![A-Za-z][a-z]*\b(?![\w.~+/=-]{2}))[\w.~+/=-]{8,}")


def placeholder(name: str) -> str:
    return "[secret:" + re.sub(r"[^\w.#-]", "_", name) + "]"


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _names_a_setting(name: str) -> bool:
    words = _words(name)
    return bool(words and _SETTING_WORD.fullmatch(words[-1])) or bool({"public", "publishable"} & set(words))


def names_a_credential(name: str) -> bool:
    """True of `BANK_TOKEN` and `apiKey`, but not of `TOKEN_URL` or `MAX_TOKENS`."""
    return any(map(_CREDENTIAL_WORD.fullmatch, _words(name))) and not _names_a_setting(name)


def takes_a_credential(parameter: str) -> bool:
    """Stricter than for variables: `project_key` and `auth_method` take none, though STRIPE_KEY holds one."""
    *before, last = _words(parameter) or [""]
    if last == "key":
        return bool({"api", "access", "private", "secret"} & set(before))
    return bool(_CREDENTIAL_WORD.fullmatch(last))


def _is_random(run: str) -> bool:
    """As keys are. Words, numbers and UUIDs are not."""
    return any(
        len(part) >= 16 and re.search(r"\d", part) and re.search(r"[A-Za-z]", part)
        for part in re.split(r"[_-]", run)
    )


def is_credential(name: str, value: str) -> bool:
    """Whether a variable holds one: by its name, as a long random string, or as a URL with a key in it."""
    if names_a_credential(name):
        return True
    if "://" in value:
        return bool(credentials_in_url(value) or random_parts(value))
    return not (_names_a_setting(name) or value.startswith("/")) and bool(random_parts(value))


def random_parts(text: str) -> list[str]:
    return list(filter(_is_random, _LONG_RUN.findall(text)))


def credentials_in_url(url: str) -> list[str]:
    found = [info.partition(":")[2] for info in _USER_INFO.findall(url)]
    found += [value for name, value in _QUERY_VALUE.findall(url) if names_a_credential(name)]
    return [unquote(each) for each in found if each]


def credentials_among(settings: Mapping[str, str]) -> list[str]:
    """The credentials in environment variables or HTTP headers."""
    found = []
    for name, value in settings.items():
        if "://" in value:
            found += credentials_in_url(value)
        elif names_a_credential(name):
            found += [value, value.rpartition(" ")[2]] if name.lower() == "authorization" else [value]
    return found


def without_credentials(error: str) -> str:
    """An error's text, without the parts of URLs and headers in which unknown credentials travel."""

    def clean(url: re.Match[str]) -> str:
        text = _QUERY_VALUE.sub(rf"\1{HIDDEN}", _USER_INFO.sub(HIDDEN, url[0]))
        return _LONG_RUN.sub(lambda run: HIDDEN if _is_random(run[0]) else run[0], text)

    return _AUTHORIZATION.sub(rf"\1 {HIDDEN}", _URL.sub(clean, error))


class Redactor:
    """Replaces known credentials, as they are and as URLs spell them, each by the text given for it."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        spelled = {
            spell(secret): shown
            for secret, shown in replacements.items()
            # Shorter values are settings like "1", found all over any text.
            if len(secret) >= 4
            for spell in (str, _in_path, _in_query)
        }
        self._replacements = sorted(spelled.items(), key=lambda pair: -len(pair[0]))

    @classmethod
    def hiding(cls, secrets: Iterable[str]) -> "Redactor":
        return cls(dict.fromkeys(secrets, HIDDEN))

    def text(self, text: str) -> str:
        for secret, shown in self._replacements:
            text = text.replace(secret, shown)
        return text

    def value(self, value: Any) -> Any:
        if not self._replacements:
            return value
        if isinstance(value, dict):
            return {self.text(key): self.value(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self.value(part) for part in value]
        return self.text(value) if isinstance(value, str) else value


def _in_path(secret: str) -> str:
    return quote(secret, safe="", errors="replace")


def _in_query(secret: str) -> str:
    return quote_plus(secret, errors="replace")
