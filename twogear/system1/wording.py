"""Rules for what an embedding misses: "refund it" and "do not refund it" have nearly one vector.

They know English only, and lean towards doubt: a false alarm costs one escalation.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from twogear.engine.spec.catalog import Tool
from twogear.system1.heads.classifier import Reading

_VERBS = (
    "add|approve|book|call|cancel|change|charge|check|close|commit|create|delete|disable|email|enable|"
    "explain|find|forward|get|give|issue|let|list|look|make|mark|move|notify|open|pay|place|push|put|refund|"
    "remove|reorder|replace|resend|reset|return|run|save|search|send|set|ship|show|stop|tell|text|track|"
    "transfer|update|write"
)
_QUESTION = r"what|what's|whats|how|why|when|where|where's|which|who"
_AUXILIARY = (
    r"is|are|was|were|did|does|do(?! (?:a|an|the|it)\b)|has|have|can|could|will|would|should|shall|may|am"
)
_FILLER = r"(?:(?:hi|hello|hey|ok|okay|so|now|actually|just|oh|first|next|please|kindly)\b\W*+)*"
_WISH = r"(?:i|we)(?:'d| would| also| just)* (?:want|need|like)"

_BREAK = re.compile(
    r"[.!?;:,]+(?:\s+|$)|[?;\n]|\s[-–—&+]\s|"
    rf"\bor(?= (?:{_VERBS})\b)|"
    r"\b(?:and|then|(?<!i )(?<!you )also|but|plus|after that|as well as)\b"
)
_NO_VERB = r"for|in|on|at|to|of|with|from|by|as|after|since|because|thank|all|not|got|found|\w+(?:ed|ly|ing)"
_ASKS = re.compile(
    rf"{_FILLER}(?:(?:{_QUESTION}|{_AUXILIARY}|{_VERBS}|{_WISH}|please)\s|"
    rf"(?!(?:{_NO_VERB})\b)\w+ (?:it|me|my|the)\b)"
)
# A clause of these words alone only points at another one: "how do I do that?"
_POINTER = re.compile(
    rf"(?:\b(?:what's|what|how|why|{_AUXILIARY}|i|me|you|your|it's|it|this|that|the|some|something|one|"
    r"to|be|with|on|out|here|right|now|hi|hello|hey|thanks|thank|please|kindly|need|help|assist|advise|"
    r"let|know|tell|check|explain|possible|going|happening|problem|wrong|urgent|done)\b\W*+)++"
)
_QUOTED = re.compile(r"\"[^\"]*\"|`[^`]*`|«[^»]*»|(?<!\w)'(?:[^']|(?<=\w)'(?=\w))+'(?!\w)|^\s*>.*", re.M)
_REPORTED = re.compile(r"\b(?:said|says|saying(?! #)|wrote|writes|told|asked|claims|claimed|for example)\b")
# These negations give the reason for a request, and leave it standing.
_COMPLAINT = re.compile(
    r"(?:\b(?:never|(?:does|did|has|have|is|was|will) ?not|(?:does|did|has|have|is|was)n'?t|won'?t)"
    r"(?: yet| been| ever)* (?:arrived?|came|come|received?|delivered|fit|"
    r"work(?:s|ed|ing)?|show(?:ed)? up|(?:turn|switch) o(?:n|ff)|(?:heat|light|power) up|suit|suitable|"
    r"right for|as (?:described|advertised|pictured)|what (?:i|we) (?:ordered|expected))"
    r"|\b(?:is|are|was|were|it's) (?:of )?no (?:good|use)"
    r"|\b(?:i|we) (?:do|did) ?n[o']?t like(?= (?:it|them|the|my)\b)"
    r"|\b(?:no longer|do ?n[o']?t) (?:need|want) (?:it|them)(?: any ?more)?(?=\s*(?:[.,!;]|$))"
    r"|\b(?:can ?not|can'?t) (?:log ?in|sign in|remember))\b"
)
_NEGATED = re.compile(
    r"n't\b|\b(?:not|no|never|nevermind|nobody|neither|nor|cannot|(?:do|does|did|wo|ca|should)nt|without|"
    r"avoid|refrain|refuse|deny|decline|hold off|wait|instead|rather than|except|forget|disregard|"
    r"ignore|skip|against|undo|scratch that|kidding|joking|"
    r"(?:stop|cancel|reject|reverse) (?:\w+(?<!th)ing|the (?:refund|cancellation)))\b"
)
_HYPOTHETICAL = re.compile(
    r"\b(?:if(?! (?:possible|you (?:can|could)\W*$))|unless|until|whether|suppose|supposing|imagine|pretend|"
    r"assuming|hypothetical(?:ly)?|in case|in theory|let's say|might|maybe|perhaps|considering|thinking|"
    r"wonder(?:ing)?|almost|nearly|(?:was|were) (?:going|about) to|tomorrow|later|only (?:when|after|once)|"
    r"thanks? (?:you )?for|provided|as long as|(?:i|we)(?:'d| would)(?! (?:\w+ )?(?:like|love|prefer|appreciate))|"
    # "When it ships" puts the action off. "When I opened it" only tells what happened.
    r"(?:once|when|after|as soon as)(?= \w)"
    r"(?! (?:possible|all|you (?:can|get a|have a)|"
    r"(?:the |my )?(?!\w+ (?:is|are)\b)\w+ (?:\w+ed|was|were|got|came|had))\b))\b"
)
_NARROWED = re.compile(r"\b(?:only|just the|minus|besides|apart from|other|keep)\b")
_DONE = re.compile(r"\b(?:already (?:\w+ )?(?:\w+ed|got|paid|sent)|refunded|cancell?ed|committed|deleted)\b")
_ABOUT = re.compile(
    r"\b(?:tell me (?:about|how|why|when|what)|explain|to (?:know|understand)|curious|question about|"
    r"ask(?:ing)? about|status of|eligible|policy|information (?:on|about))\b"
)
_POLITE = re.compile(
    rf"{_FILLER}(?:(?:can|could|would|will) you|(?:can|could|may) (?:i|we) (?:please )?(?:get|have))\b"
)
_INQUIRY = re.compile(rf"{_FILLER}(?:(?:{_QUESTION})\b|(?:{_AUXILIARY})\s)")
_RELATIVE = re.compile(r"which (?:is|are|was|were|has|have|i|we|came|arrived)\b")
_RETRACTION = re.compile(
    r"^(?:(?:actually|no|wait|sorry|oh|never ?mind(?: that)?|(?:forget|scratch|ignore) (?:that|it)|"
    r"i(?:'ve| have)? changed my mind|change of plans?|on second thoughts?|instead)\b[ ,.:;!-]*)++(?=\w)"
    r"(?<=[,.:;!-] )|\binstead(?=\W*$)"
)
_FAREWELL = re.compile(
    r"\b(?:thanks?|cheers|(?:good)?bye|never ?mind|forget it|nothing (?:else|more)|that(?:'s| is) (?:all|it))\b"
)
_COURTESY = re.compile(
    r"(?:\W*+\b(?:ok|okay|great|perfect|good|fine|no|oh|actually|you|very|so|much|a|lot|for|your|the|help|now|"
    r"today|have|nice|day|many|and)\b)*+\W*+"
)


def _plain(text: str) -> str:
    return text.casefold().translate(str.maketrans("‘’ʼ“”„", "'''\"\"\"", "\u200b\u200c\u200d\u00ad"))


def without_values(text: str, values: Iterable[object]) -> str:
    """Drop quotations that are arguments: the words of a commit message ask for nothing."""
    known = {_plain(value).strip("\"'") for value in values if isinstance(value, str)}
    return _QUOTED.sub(lambda found: "#" if found[0][1:-1].strip() in known else found[0], _plain(text))


def without_retraction(text: str) -> str:
    """In a later message, "Forget that, ..." and "... instead" negate the earlier request, not this one."""
    return _RETRACTION.sub("", _plain(text))


def is_closing(text: str) -> bool:
    """Whether a message only thanks, takes leave or calls the request off."""
    rest, farewells = _FAREWELL.subn(" ", _plain(text))
    return bool(farewells and _COURTESY.fullmatch(rest))


def _split(text: str) -> list[str]:
    return [" ".join(part.split()) for part in _BREAK.split(text) if part.strip()]


def clauses(text: str) -> list[str]:
    """The parts of a text that could each be a request."""
    parts = _split(_plain(text))
    return [part for part in parts if not _POINTER.fullmatch(part)]


def asks_for_something(clause: str) -> bool:
    return bool(_ASKS.match(clause))


def is_plain_request(text: str) -> bool:
    """False for text that is negated, quoted, hypothetical or narrowed, or that only asks about an action."""
    text = _plain(text)
    if any(rule.search(text) for rule in (_QUOTED, _REPORTED, _HYPOTHETICAL, _NARROWED, _ABOUT)):
        return False
    if _NEGATED.search(_COMPLAINT.sub(" ", text)):
        return False
    if _DONE.search(text) and not re.search(rf"\b(?:{_WISH}|please|(?:can|could) (?:you|i))\b", text):
        return False
    parts = _split(text)
    polite = [part for part in parts if _POLITE.match(part)]
    if "?" in text and not polite and "please" not in text:
        return False
    # With no question mark, ", which is broken" goes on with the clause before it.
    asides = [part for part in parts[1:] if "?" not in text and f", {part}" in text and _RELATIVE.match(part)]
    return not any(_INQUIRY.match(part) for part in parts if part not in polite + asides)


_MAX_CLAUSES = 12
_SURE_OF_CLAUSE = 0.8


def asks_for_more(
    text: str, tool: Tool, done: Collection[str], tools: Mapping[str, Tool], read: Callable[[str], Reading]
) -> bool:
    """`done` are the tools that have already run for this request. Costs an encoder pass for each clause."""
    parts = clauses(text)
    if len(parts) < 2:
        return False
    if len(parts) > _MAX_CLAUSES:
        return True
    # In "The lamp is cracked, refund it", the last words alone read as the step that the playbook will take.
    served = {tool.name, *tool.writes, *done}
    readings = [(read(part), asks_for_something(part)) for part in parts]
    asked = [reading for reading, asks in readings if asks]
    # Beside a write, a request that only resembles it is taken for another one.
    same = 0.0 if tool.rules.effect == "read" else _SURE_OF_CLAUSE
    if len(asked) > 1 and any(entry.tool not in served or entry.confidence < same for entry in asked):
        return True
    # A clause that is not worded as a request is most often the reason for one. It counts only if
    # it is a sure sign of a write: "a refund would be nice".
    return any(
        asks or tools[entry.tool].rules.effect != "read"
        for entry, asks in readings
        if entry.tool and entry.tool not in served and entry.confidence >= _SURE_OF_CLAUSE
    )
