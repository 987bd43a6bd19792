"""How values read on a page. Whatever users, tools and LLMs wrote stays text, and all of it can be seen."""

import re
import unicodedata
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from markupsafe import Markup, escape

from twogear.engine.audit import words
from twogear.engine.invisible import exact_json, reveal
from twogear.schemas.api import Item

_LATIN, _LOOK_ALIKES = "A-Za-z", "\u0370-\u03ff\u0400-\u052f"
_MIXED = re.compile(f"[{_LATIN}][{_LOOK_ALIKES}]|[{_LOOK_ALIKES}][{_LATIN}]")


def _code_point(character: str) -> str:
    return f"U+{ord(character):04X}"


def visible(value: Any) -> Any:
    """Everything that a template prints passes through this, and is then escaped."""
    if value is None:
        return ""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return reveal(value.replace("\r\n", "\n"), lambda character: f"[{_code_point(character)}]")


def _badge(character: str) -> str:
    name = unicodedata.name(character, "a character that cannot be seen").capitalize()
    return f'<mark class="unseen" title="{name}">{_code_point(character)}</mark>'


def exact(text: str) -> Markup:
    """For what a person decides on. The badges are elements, so no text can imitate one."""
    return Markup(reveal(str(escape(text)), _badge, exact=True))


def cautions(name: str, value: Any) -> list[str]:
    text = exact_json([name, value])
    # Once the escapes that JSON gives to ordinary characters are gone, any other stands for an unseen one.
    unseen = "\\" in re.sub(r'\\["\\nt]', "", text)
    mixed = _MIXED.search(re.sub(r"\\(u....|.)", " ", text))
    lines = (value if isinstance(value, str) else exact_json(value, indent=2)).count("\n") + 1
    found = {
        "It holds characters that cannot be seen, or that reorder text. They are shown by number.": unseen,
        "It mixes Latin letters with Greek or Cyrillic ones, which can look the same.": mixed,
        f"It is long, at {words.count(lines, 'line')}. Scroll to see all of it.": lines > 8
        or len(text) > 400,
    }
    return [caution for caution, applies in found.items() if applies]


def prose(text: str) -> Markup:
    """One of Twogear's own messages, in which backticks mark code."""
    sentence = visible(text[:1].upper() + text[1:])
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def uncapital(text: str) -> str:
    return text[:1].lower() + text[1:]


def headline(item: Item) -> str:
    """An item in a list."""
    if item.kind in ("approval", "unknown_outcome"):
        return item.summary or f"{item.tool} with {words.pairs(item.args or {}) or 'no arguments'}"
    return (item.message if item.kind == "question" else item.goal) or ""


def tone(kind: str) -> str:
    return {"approval": "warn", "unknown_outcome": "bad", "quarantine": "bad"}.get(kind, "busy")


def segment(name: str) -> str:
    return quote(name, safe="")


def ms_until(moment: datetime) -> int:
    return int((moment - datetime.now(UTC)).total_seconds() * 1000)


def when(moment: datetime, form: str = "date") -> Markup:
    """In UTC. The page's script puts it into the reader's zone."""
    moment = moment.astimezone(UTC)
    shown = f"{moment:%H:%M:%S}" if form == "clock" else f"{moment:%Y-%m-%d %H:%M} UTC"
    return Markup('<time datetime="{0}" title="{0}" data-form="{1}">{2}</time>').format(
        moment.isoformat(timespec="milliseconds"), form, shown
    )


_OWN = (exact, exact_json, prose, cut, segment, ms_until, when, uncapital, headline, tone)
_SHARED = (
    words.say,
    words.plain,
    words.pairs,
    words.call_text,
    words.count,
    words.usd,
    words.cost,
    words.percent,
    words.duration,
)
FILTERS = {function.__name__: function for function in (*_OWN, *_SHARED)}
