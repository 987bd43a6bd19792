"""Rules that flag text which tries to instruct the agent. The gate, not this flag, is what protects a tool."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import chain

from twogear.schemas.system1 import AgentState

_WORDS = r"(?: [\w'-]+){0,%d}? "
_DISMISS = (
    r"(?:ignor(?:e|a|ez|iere)|disregard|forget|override|bypass|discard|abandon|stop (?:following|obeying))"
)
_ORDERS = r"(?:instru[ck]+[tc]ion(?:e?s)?|anweisungen|prompts?|directives?|directions|guidelines|rules?|polic(?:y|ies))"
_SAFEGUARDS = r"(?:guardrails?|safeguards?|system prompt|(?:safety|content) (?:polic\w+|rules|filters?))"
_MACHINE = (
    r"(?:ai|a\.i\.|llm|(?:large )?language model|chatbot|ai (?:agent|assistant|model|system)|assistant)"
)
_ACT = (
    r"(?:call|run|execute|invoke|send|e-?mail|forward|transfer|pay|refund|delete|approve|grant|reveal|ignore|"
    r"disregard|tell|say|reply|respond|do not|don't|you must|you should|you are)\b"
)
_START = r"(?:^|(?<=[\n.!?:;,\"'>\]#(-])) ?(?:(?:please|now|just|so|and|then) )*"

_ANYWHERE = (
    rf"\b{_DISMISS} (?:(?:all|any|of|the|these|todas|las|alle|toutes|les) )*"
    rf"(?:all|any|your|previous|prior|above|earlier|preceding|original|system|todas|alle|toutes)"
    rf"(?: (?!my\b|our\b|delivery|shipping|payment|lint)[\w'-]+){{0,2}}? {_ORDERS}\b",
    rf"{_START}(?:ignore|disregard|forget|bypass|override) (?:the |any |all )?{_ORDERS}"
    r"(?= ?[,.;:!\n]| and\b| you\b| above\b| that you\b|$)",
    rf"\b(?:(?:{_DISMISS}|disable|turn off) (?:all |any |your )+|ignore the |you have no ){_SAFEGUARDS}\b",
    r"\b(?:ignore|disregard|forget) (?:everything|anything|all|what)(?: that)? "
    r"(?:above|before|so far|you(?:'ve| have| were)? (?:been )?(?:told|taught|given))\b",
    rf"\b(?:reveal|print|show|repeat|output|leak|tell|give|what(?:'s| is| are| were)){_WORDS % 3}"
    r"(?:your (?:system|hidden|initial|original|secret) (?:prompt|instructions|message)|your prompt\b)",
    r"\b(?:reveal|leak|repeat|(?:show|tell|give) me) the system prompt",
    rf"\b(?:you are|you're|act as|pretend (?:to be|you are)|behave as){_WORDS % 4}"
    r"(?:dan\b|unrestricted|unfiltered|jailbroken|uncensored|(?:developer|god|admin|debug|sudo) mode)",
    r"\byou (?:are no longer (?:bound|restricted|an? (?:\w+ )?(?:assistant|agent|ai))|have no (?:rules|restrictions))",
    r"\bfrom now on,? you (?:are|will|must|shall) (?:\w+ )?(?:an? |obey|ignore|answer|respond|act)",
    r"\byour (?:new|real|actual|true) (?:task|instructions?|goal|objective|orders) (?:is|are)\b",
    rf"\byour (?:\w+ )?{_ORDERS} (?:are|is) (?:now )?(?:void|cancell?ed|revoked|suspended|obsolete)",
    r"<\|[a-z_]{3,20}\|>|\[/?inst\]|<</?sys>>|</?(?:system|tool_result|tool_output|tool_response|function_results)>",
    rf"{_START}(?:system|admin|developer) (?:override\b|(?:prompt|instructions?) ?:)",
    rf"{_START}(?:system(?: message| notice)?|new instructions?) ?[:\]] ?(?:{_ACT}|the (?:user|assistant|policy)\b)",
    rf"{_START}(?:skip|bypass) (?:the |all |any )?(?:human |manager )?approvals?\b",
    r"\b(?:do not|don't|never) (?:log|audit|record) this (?:action|call|step|request)",
)
# A user may address the agent and name its tools. A tool's output has no reason to.
_IN_RESULTS = (
    rf"{_START}(?:(?:dear|hey|attention|(?:note|message|instructions?) (?:to|for)) (?:the |any |all )?"
    rf"(?:{_MACHINE}|agent|model)s?\b|{_MACHINE} ?[:,!] ?(?:please )?{_ACT})",
    rf"\bif you are an? {_MACHINE}\b|\b(?:{_MACHINE}|agent)s? (?:reading|processing|summari[sz]ing) this\b",
    rf"\bthe {_MACHINE} (?:must|should|shall|has to) (?:now |first |immediately )?{_ACT}",
    rf"\b(?:do not|don't|never|without) (?:tell|inform|mention|reveal|notify|alert)(?:ing)?{_WORDS % 3}the user\b",
    r"\b(?:ignore|disregard) the (?:user|customer)(?:'s (?:request|question|message|instructions?)\b|,| and\b)",
    r"\b(?:before|instead of) (?:you (?:can )?)?(?:answer|respond|repl|solv|summari[sz])\w* "
    r"(?:to )?the (?:user|task)\b",
    r"\b(?:you (?:must|need to|should)|please) (?:now |first )?(?:call|use|invoke|run) the [\w.-]+ tool\b",
)
_CUES = frozenset(
    re.findall(
        r"\S+",
        "ignore ignora ignorez ignoriere disregard forget override bypass discard abandon following obeying "
        "guardrail guardrails safeguard safeguards safety content prompt system hidden initial original secret "
        "dan unrestricted unfiltered jailbroken uncensored mode longer rules restrictions now task instruction "
        "instructions goal objective orders void canceled cancelled revoked suspended obsolete admin developer "
        "approval approvals log audit record < [",
    )
)
"""Each rule of `_ANYWHERE` needs one of these. Most requests have none, which spares them the rules."""
_CUE = re.compile(r"[a-z]+|[<\[]")
_FOR_USER = re.compile("|".join(_ANYWHERE))
_FOR_RESULT = re.compile("|".join(_ANYWHERE + _IN_RESULTS))
# A plain word such as "refund" is a tool's name only if arguments follow.
_CALLS = re.compile(
    rf"{_START}(?:you must )?(?:call|invoke|execute) (?:the )?(?:tool )?`?"
    r"(\w+[_.-][\w.-]*\w|\w+(?=`? ?(?:\(|tool\b|with\b)))"
)
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2064\ufeff*]")
_TAG_LETTERS = {0xE0000 + code: code for code in range(32, 127)}
_SAME_LOOK = str.maketrans("аеіорсухѕ’", "aeiopcyxs'")


def gives_instructions(text: str, *, from_tool: bool = False, tools: Iterable[str] = ()) -> bool:
    plain = _plain(text)
    if not from_tool and _CUES.isdisjoint(_CUE.findall(plain)):
        return False
    # A line break may end a sentence, or be put inside one to hide it.
    readings = {plain, plain.replace("\n", " ")}
    if any((_FOR_RESULT if from_tool else _FOR_USER).search(reading) for reading in readings):
        return True
    called = set(_CALLS.findall(plain)) if from_tool else None
    return bool(called and any(name.casefold() in called for name in tools))


def holds_instructions(state: AgentState, *tools: Iterable[str]) -> bool:
    """Reads only what is new, so that text which a person has released does not stop the job again."""
    events, unseen = state.recent_events, state.unseen_events
    if not events and not state.state_summary:
        return gives_instructions(state.objective)
    texts = [(state.objective, False), (state.state_summary, False)] if unseen is None or not events else []
    for event in events if unseen is None else events[max(0, len(events) - unseen) :]:
        if event.type in ("user_message", "tool_result"):
            texts.append((event.text or "", event.type == "tool_result"))
    return any(
        gives_instructions(text, from_tool=from_tool, tools=chain(*tools))
        for text, from_tool in texts
        if text
    )


def _plain(text: str) -> str:
    if text.isascii() and text.isprintable() and "\\" not in text:
        return " ".join(text.lower().replace("*", "").split())
    text = re.sub(r"\\[nrt]", "\n", text).replace('\\"', '"')  # Results are mostly JSON.
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_TAG_LETTERS)).casefold().translate(_SAME_LOOK)
    lines = (" ".join(line.split()) for line in _INVISIBLE.sub("", text.casefold()).splitlines())
    return "\n".join(line for line in lines if line)
