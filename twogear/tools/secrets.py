"""The credentials that an agent file gives its tools. They pass only between the toolbox and the tool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from twogear.engine.errors import ToolError
from twogear.engine.redaction import (
    PLACEHOLDER,
    credentials_among,
    credentials_in_url,
    names_a_credential,
    random_parts,
)
from twogear.engine.spec.servers import McpSpec

Place = tuple[str, ...]
"""A tool's name, then the keys that lead to a value in its arguments. The items of a list share a place."""


@dataclass(frozen=True)
class Secrets:
    values: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Each credential, under its placeholder."""
    uses: Mapping[Place, Sequence[Sequence[str]]] = field(default_factory=dict)
    """What the file wrote at each place: the fixed pieces of the text, around its `{{templates}}`."""

    def fill(self, place: Place, value: Any) -> Any:
        """The value with its placeholders filled in. Raises ToolError for one that the file did not put there.

        Whoever proposes a call can write a placeholder, and must not thereby send the credential elsewhere.
        """
        if isinstance(value, dict):
            return {key: self.fill((*place, key), part) for key, part in value.items()}
        if isinstance(value, list):
            return [self.fill(place, part) for part in value]
        if not isinstance(value, str) or not (found := PLACEHOLDER.search(value)):
            return value
        for pieces in self.uses.get(place, ()):
            if (gaps := _between(pieces, value)) is not None and not any(map(PLACEHOLDER.search, gaps)):
                filled = (PLACEHOLDER.sub(lambda each: self.values.get(each[0], each[0]), p) for p in pieces)
                return "".join(piece + gap for piece, gap in zip(filled, [*gaps, ""], strict=True))
        raise ToolError(
            f"{found[0][:100]} stands for a credential, which is sent only where the agent file puts it. "
            f"Leave it out of {'.'.join(place[1:])}, or give it under `args` of {place[0]}"
        )


def credentials_of(spec: McpSpec) -> list[str]:
    """Those in `env`, `headers`, `oauth` and URLs, and the values of arguments like `--token X`."""
    arguments = spec.command or []
    words = [word for argument in arguments for word in argument.split("=", 1)]
    found = [value for flag, value in pairwise(words) if _takes_a_credential(flag, value)]
    found += [
        each for word in (spec.url or "", *arguments) if "://" in word for each in credentials_in_url(word)
    ]
    found += [spec.oauth.client_secret] if spec.oauth else []
    found += random_parts(spec.url or "")
    return found + credentials_among(spec.env) + credentials_among(spec.headers)


def _takes_a_credential(flag: str, value: str) -> bool:
    """`--no-auth ./data` and `--auth none` pass none."""
    is_value = len(value) >= 6 and not value.startswith(("-", "/", "./", "~/"))
    return flag.startswith("-") and names_a_credential(flag) and is_value


def _between(pieces: Sequence[str], text: str) -> list[str] | None:
    """What the text has between these pieces, if it consists of them in this order."""
    if len(pieces) == 1:
        return [] if text == pieces[0] else None
    first, *middle, last = pieces
    if len(text) < len(first) + len(last) or not (text.startswith(first) and text.endswith(last)):
        return None
    rest, gaps = text[len(first) : len(text) - len(last)], []
    for piece in middle:
        if (start := rest.find(piece)) < 0:
            return None
        gaps.append(rest[:start])
        rest = rest[start + len(piece) :]
    return [*gaps, rest]
