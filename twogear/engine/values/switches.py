"""Reading a boolean argument from the words of a request."""

import re

from twogear.engine.values.forms import Unfit
from twogear.engine.values.parameters import Parameter
from twogear.engine.values.words import FILLERS, NEGATION, Span, overlaps, stem

_PREFIXES = {
    "include",
    "use",
    "enable",
    "enabled",
    "show",
    "get",
    "allow",
    "flag",
    "active",
    "state",
    "value",
}
_OFF = re.compile(r"(?i)\b(?:off|disabled?|deactivated?|false|skip|omit|hide)\b")
_ON = re.compile(r"(?i)\b(?:(?:turn|switch)\b.{0,40}?\bon|on\W*$|enabled?|activated?|true)\b")
_CLAUSE = re.compile(r"(?:(?!\b(?:and|but)\b)[^,;.!?\n])+")


def read_switch(parameter: Parameter, text: str, subject: set[str], quoted: list[Span]) -> bool | None:
    """None if the request does not speak of it. The tool's own name, in `subject`, is no sign."""
    keys = {stem(word) for word in parameter.words if word not in FILLERS | _PREFIXES} - subject
    said = set()
    for clause in _CLAUSE.finditer(text):
        found = re.compile(r"[^\W_]+").finditer(text, *clause.span())
        words = {stem(word[0].casefold()): word for word in found if not overlaps(word.span(), quoted)}
        off, on = bool(_OFF.search(clause[0])), bool(_ON.search(clause[0]))
        if keys and keys <= words.keys():
            start, end = min(words[key].start() for key in keys), max(words[key].end() for key in keys)
            negated = bool(NEGATION.search(text, clause.start(), start))
            if (off and (on or negated)) or NEGATION.search(text, end, clause.end()):
                raise Unfit("ambiguous_argument")
            said.add(not (off or negated))
        elif not keys and (off or on) and (parameter.required or not subject.intersection(parameter.words)):
            if (off and on) or NEGATION.search(clause[0]):
                raise Unfit("ambiguous_argument")
            said.add(on)
    if len(said) > 1:
        raise Unfit("ambiguous_argument")
    return said.pop() if said else None
