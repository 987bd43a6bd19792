"""Reading arguments that have no binding: which mention in the request belongs to which parameter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import pairwise
from typing import Any

from twogear.engine.arguments.forms import Unfit
from twogear.engine.arguments.mentions import Mention
from twogear.engine.arguments.parameters import Parameter
from twogear.engine.arguments.words import FILLERS, NEGATION, Span, overlaps, stem, stems_of, words_of

_PLACES = {"location", "city", "country", "region", "area", "place"}
PREPOSITIONS = {
    "from": {"from", "origin", "source", "start", "departure", "old", "base"},
    "since": {"from", "start", "since"},
    "to": {"to", "destination", "target", "end", "recipient", "new"},
    "until": {"to", "end", "until"},
    "in": _PLACES,
    "at": _PLACES,
    "near": _PLACES,
}
_LINKS = {*PREPOSITIONS, "over", "after", "before", "during", "within", "please", "now", "today", "tomorrow"}
_LIMITS = {"min", "max", "minimum", "maximum", "limit", "threshold"}
_QUALIFIERS = {
    "by": {"by", "delta", "change", "step", "increment", "increase", "decrease", "factor", "divisor"},
    "from": PREPOSITIONS["from"] | {"year"} | _LIMITS,
    **dict.fromkeys(("than", "least", "most"), _LIMITS),
}
_INTRODUCE_AN_ID = {"id", "number", "no", "is"}


def is_misplaced(parameter: Parameter, mention: Mention, text: str) -> bool:
    before = words_of(text[max(0, mention.span[0] - 60) : mention.span[0]])
    last = before[-1] if before else ""
    following = re.match(r" (\w+)", text[mention.span[1] :])
    after = following[1].casefold() if following else ""
    if mention.kind == "name":
        # "Canadian dollars" names no currency, but "Thai food" is a `food_type`.
        alone = not after or after in FILLERS | _LINKS or after.endswith(("ing", "ed", "ly"))
        return not alone and ("name" in parameter.words or stem(after) not in stems_of(parameter.name))
    if mention.kind == "option":
        return last == "from" and not _QUALIFIERS["from"].intersection(parameter.words)
    if mention.kind != "number":
        return False
    if parameter.is_identifier and len(parameter.words) > 1:
        # "Order 2" is one. "My 2 orders" and "the 2nd order" are not.
        named = stem(last) in stems_of(parameter.name) or last in _INTRODUCE_AN_ID
        return not (named or text[: mention.span[0]].endswith("#") or (last == "of" and "id" in before[-2:]))
    if last == "at" and not mention.unit and stem(after) not in stems_of(parameter.name):
        return not {"at", "hour", "time"}.intersection(parameter.words)
    # "Lower it by 3" and "more than 3" do not set it to 3.
    return last in _QUALIFIERS and not _QUALIFIERS[last].intersection(parameter.words)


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


_MONEY = {"amount", "price", "cost", "budget"}
_BOUNDARY = re.compile(r"[,;.!?\n](?:\s|$)|\b(?:and|or|but)\b")
_LIST_GAP = re.compile(r",? (?:and )?|,")
_GOES_ON = re.compile(r"(?: \w+)?,? (?:and|or) ")
_NAMED = 2.0
"""The score from which the words beside a mention name its parameter, and do not merely hint at it."""


@dataclass
class Assignment:
    values: dict[str, Any] = field(default_factory=dict)
    faults: dict[str, Unfit] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)


def assign(
    parameters: Sequence[Parameter],
    text: str,
    mentions: Sequence[Mention],
    taken: list[Span],
    *,
    subject: set[str],
    today: date | None,
    infer_text: bool,
) -> Assignment:
    """`subject` has the stems of the tool's name. With `infer_text`, a lone name fills a lone text parameter."""
    result = Assignment()
    quoted = [mention.span for mention in mentions if mention.kind == "quoted"]
    options = _options_in(text, parameters, taken, quoted)
    spoken_for = [*taken, *(option.span for option in options)]
    free = sorted(
        [*options, *(m for m in mentions if not overlaps(m.span, spoken_for))], key=lambda m: m.span
    )
    edges = [*taken, *(mention.span for mention in free)]
    scores = {
        (parameter.name, mention): _score(parameter, mention, text, edges, parameters)
        for parameter in parameters
        for mention in free
        if parameter.could_take(mention) and not is_misplaced(parameter, mention, text)
    }
    open_ = {parameter.name: parameter for parameter in parameters}

    def settle(name: str, chosen: list[Mention]) -> None:
        parameter = open_.pop(name)
        result.spans += [mention.span for mention in chosen]
        for key in [key for key in scores if key[0] == name or key[1] in chosen]:
            del scores[key]
        try:
            if any(NEGATION.search(_before(text, mention.span, edges)[-16:]) for mention in chosen):
                raise Unfit("ambiguous_argument")
            if parameter.is_list and _is_part_of_longer_list(chosen, text):
                raise Unfit("ambiguous_argument")
            values = [parameter.value_of(mention, today) for mention in chosen]
            if not parameter.is_list and any(value != values[0] for value in values):
                raise Unfit("ambiguous_argument", parameter.options or None)
            result.values[name] = [x for value in values for x in value] if parameter.is_list else values[0]
        except Unfit as unfit:
            result.faults[name] = unfit

    while pair := _clearest(scores, open_) or _only_fit(scores, open_, infer_text):
        name, mention = pair
        fitting = [other for owner, other in scores if owner == name]
        alone = open_[name].kind == "option" and all(o == name for o, m in scores if m in fitting)
        settle(name, fitting if alone else _run_around(mention, fitting, text, open_[name].is_list))
    for name, mention in _numbered(scores, open_):
        settle(name, [mention])
    for parameter in open_.values():
        if parameter.kind == "boolean" and not parameter.is_list:
            try:
                if (truth := read_switch(parameter, text, subject, quoted)) is not None:
                    result.values[parameter.name] = truth
            except Unfit as unfit:
                result.faults[parameter.name] = unfit
        elif parameter.required and sum(name == parameter.name for name, _ in scores) > 1:
            result.faults[parameter.name] = Unfit("ambiguous_argument")
    return result


def _options_in(
    text: str, parameters: Sequence[Parameter], taken: list[Span], quoted: list[Span]
) -> list[Mention]:
    found: list[Mention] = []
    spellings = {str(option) for parameter in parameters for option in parameter.options}
    for option in sorted(spellings, key=lambda option: (-len(option), option)):
        if not (words := words_of(option)):
            continue
        # "IN" and "US" are codes only in capitals.
        exact = (len(option) <= 2 and option.isupper()) or not re.fullmatch(r"[\w -]+", option)
        spelled = re.escape(option) if exact else "(?i:" + r"[ _-]?".join(map(re.escape, words)) + "s?)"
        for match in re.finditer(rf"(?<![\w'’./@-]){spelled}(?![\w@+#]|[-./]\w)", text):
            inside = [span for span in quoted if span != (match.start() - 1, match.end() + 1)]
            if not overlaps(match.span(), [*taken, *inside, *(mention.span for mention in found)]):
                found.append(Mention("option", match.span(), option))
    # "Turn on the light in the hall": a little word is an option only if no other one is named.
    return [m for m in found if m.text.casefold() not in FILLERS - {"on"} or len(found) == 1]


def _is_part_of_longer_list(chosen: list[Mention], text: str) -> bool:
    before, after = text[: chosen[0].span[0]], text[chosen[-1].span[1] :]
    return chosen[0].kind != "numbers" and bool(
        _GOES_ON.match(after) or before.endswith((" and ", " and the "))
    )


def _before(text: str, span: Span, edges: list[Span]) -> str:
    start = max((end for _, end in edges if end <= span[0]), default=0)
    return _BOUNDARY.split(text[start : span[0]])[-1]


def _score(
    parameter: Parameter, mention: Mention, text: str, edges: list[Span], rivals: Sequence[Parameter]
) -> float:
    """How clearly the words on either side point to this parameter. Nearer words count for more."""
    lead = words_of(_before(text, mention.span, edges))
    stop = min((start for start, _ in edges if start >= mention.span[1]), default=len(text))
    tail = words_of(_BOUNDARY.split(text[mention.span[1] : stop])[0])[:2]
    nearness = {
        stem(word): 0.8 - 0.3 * i for i, word in enumerate(tail) if not FILLERS.intersection(tail[: i + 1])
    }
    content = [word for word in lead if word not in FILLERS][::-1][:3]
    nearness |= {stem(word): 1 - 0.3 * i for i, word in reversed(list(enumerate(content)))}
    if len(parameter.name) == 1 and lead[-1:] == parameter.words:
        return 2 * _NAMED
    others = [rival for rival in rivals if rival is not parameter and rival.could_take(mention)]
    named = stems_of(parameter.name)
    described = stems_of(parameter.description).difference(
        named, *(stems_of(f"{r.name} {r.description}") for r in others)
    )
    if mention.kind == "name":
        # The words before a name are mostly about something else: "the weather of Paris".
        nearness = {key: near for key, near in nearness.items() if near >= 0.8}
        nearness |= dict.fromkeys(stems_of(mention.text), 1.0)
        described = set()
    score = sum(3 * nearness.get(key, 0) for key in sorted(named))
    score += max((nearness.get(key, 0) for key in described), default=0)
    preposition = next((word for word in reversed(lead[-2:]) if word != "the"), "")
    score += _NAMED * bool(PREPOSITIONS.get(preposition, set()).intersection(parameter.words))
    if mention.unit:
        score += _NAMED * (mention.unit in parameter.units)
        score += _NAMED * (mention.unit[0] == "money" and bool(_MONEY.intersection(parameter.words)))
    elif mention.kind == "number" and "year" in parameter.words:
        score += _NAMED * bool(re.fullmatch(r"1\d{3}|20\d\d", mention.text))
    return round(score, 6)


Scores = dict[tuple[str, Mention], float]


def _clearest(scores: Scores, open_: dict[str, Parameter]) -> tuple[str, Mention] | None:
    """A pair that is well ahead of every other use of its parameter and of its mention."""
    for (name, mention), score in sorted(scores.items(), key=lambda item: -item[1]):
        rivals = [
            other
            for (owner, candidate), other in scores.items()
            if (owner != name and candidate == mention) or (owner == name and candidate.text != mention.text)
        ]
        enough = 0.7 if open_[name].required and open_[name].kind != "text" else _NAMED
        if score >= enough and score >= 1.4 * max(rivals, default=0):
            return name, mention
    return None


def _only_fit(scores: Scores, open_: dict[str, Parameter], infer_text: bool) -> tuple[str, Mention] | None:
    """A parameter and a mention that have no one but each other."""
    evident = {name for name, p in open_.items() if p.kind in ("option", "email", "url") or p.pattern}
    for name, mention in scores:
        parameter = open_[name]
        takers = {owner for owner, other in scores if other == mention}
        takers = takers & evident or {owner for owner in takers if open_[owner].required}
        rivals = {other.text for owner, other in scores if owner == name} - {mention.text}
        shaped = parameter.kind != "text" or name in evident or mention.kind == "quoted"
        sure = shaped or parameter.is_identifier or infer_text
        if sure and takers == {name} and (parameter.kind == "option" or parameter.is_list or not rivals):
            return name, mention
    return None


def _run_around(mention: Mention, fitting: list[Mention], text: str, is_list: bool) -> list[Mention]:
    """The mention and those listed with it, as in "A-1, A-2 or A-3". Repeats of it come along."""
    runs = [[fitting[0]]]
    for left, right in pairwise(fitting):
        gap = text[left.span[1] : right.span[0]]
        if left.kind == right.kind and (gap == " or " or (is_list and _LIST_GAP.fullmatch(gap))):
            runs[-1].append(right)
        else:
            runs.append([right])
    return next(run for run in runs if mention in run)


def _numbered(scores: Scores, open_: dict[str, Parameter]) -> list[tuple[str, Mention]]:
    """`side1` and `side2` take two mentions in the order given."""
    names = [name for name, parameter in open_.items() if parameter.required and name[-1:].isdigit()]
    mentions = list(dict.fromkeys(mention for name, mention in scores if name in names))
    if len(names) != len(mentions) or len({name[:-1] for name in names}) != 1:
        return []
    pairs = list(zip(sorted(names), sorted(mentions, key=lambda mention: mention.span), strict=True))
    return pairs if all(pair in scores for pair in pairs) else []
