"""The words that a request may hold without meaning anything more.

This is an allowlist. Courtesy that it lacks is an unknown word like any other, and costs one escalation.
"""

import re
from dataclasses import dataclass

_PLEASE = r"please|pls|plz|kindly|bitte|por favor|s'il (?:vous|te) pla[iî]t|per favore"
_ADDRESSEE = (
    r"there|all|folks|(?:(?:customer )?(?:support|service|care) )?team|(?:customer )?support|"
    r"customer (?:service|care)|sirs?(?:(?: or |/)madam)?|madam"
)
_HELLO = (
    r"hi|hello|hey|hiya|greetings|good (?:morning|afternoon|evening|day)|"
    r"hallo|guten (?:tag|morgen|abend)|sehr geehrte damen und herren|bonjour|hola|buenos d[ií]as|buongiorno"
)
_THANKS = (
    r"(?:many thanks|thanks|thank you|thx)(?: a lot| so much| very much| again)?"
    r"(?: in advance| for (?:your|the) help)?|cheers|have a (?:nice|good|great) day|"
    r"(?:(?:best|kind|warm) )?regards|best wishes|(?:yours )?sincerely|(?<=\n)best(?=,)|"
    r"danke(?: ?schön| sehr)?|vielen dank|mit freundlichen grüßen|(?:viele|beste|liebe) grüße|"
    r"merci(?: beaucoup)?|cordialement|(?:muchas )?gracias|saludos|grazie"
)
_GAP = r"(?:[\s.,!–—-]|:-?\)|[🙂😊🙏])*+"
_GREETING = re.compile(
    rf"\s*(?:(?:{_HELLO})(?: (?:{_ADDRESSEE}))?|dear (?:{_ADDRESSEE}))(?![\w'-]){_GAP}", re.I
)
_SIGN_OFF = re.compile(
    rf"(?<![\w'-])(?:(?:{_THANKS}|{_PLEASE})\b{_GAP})++\Z|"
    rf"(?<![\w'-])(?:(?:{_THANKS})\b{_GAP})++(?<=\s)(?P<name>[^\W\d_]++(?:[ -][^\W\d_]++){{0,2}})\.?\s*\Z",
    re.I,
)
_LONGEST_SIGN_OFF = 120
_CUE = re.compile(
    r"please|pl[sz]|kindly|bitte|favor|pla[iî]t|thank|thx|cheers|have a|regards|best|sincerely|dank|grü|merci|"
    r"cordial|gra[cz]i|saludos"
)
"""Every way to say please or thanks holds one of these, and this search is many times quicker."""
_PLEASE_WORD = re.compile(rf"(?<![\w'-])(?:{_PLEASE})(?![\w'-]),?", re.I)

_CLAUSE = r"(?:^|(?<=[.!?,;:]))\s*"
_CAN_YOU = re.compile(rf"{_CLAUSE}(?:can|could|would|will) you ([^.!?]*)\??")
_CAN_I_HAVE = re.compile(rf"{_CLAUSE}(?:can|could|may) (?:i|we) (?:get|have) ([^.!?]*)\??")
_WISH = r"(?:i|we)(?:'d like| would like| want| need| wish)"
_WISH_TO = re.compile(rf"{_CLAUSE}(?:{_WISH}(?: you)? to|go ahead and) ")
_WISH_FOR = re.compile(rf"(?<![\w'])(?:{_WISH}|would like) ")
_ARTICLE = re.compile(r"(?<![\w'-])(?:the|an?|my|our|d(?:er|ie|as|en|em)|m?eine?[nmr]?) (?=[\w#])")

_FAREWELL = re.compile(
    rf"(?:\W*+(?:{_THANKS}|(?:good)?bye|never ?mind|forget it|nothing else|that(?:'s| is) (?:all|it)|"
    r"ok(?:ay)?|great|perfect|no)\b)++\W*+",
    re.I,
)


@dataclass(frozen=True)
class Message:
    """Where a request stands between its greeting and its sign-off."""

    start: int
    end: int
    signature: str = ""
    """The capitalised words after the sign-off. Whether they are a name is the encoder's to say."""


def message_in(text: str) -> Message:
    start = greeting.end() if (greeting := _GREETING.match(text)) else 0
    sign_off = _CUE.search(text.lower()) and _SIGN_OFF.search(text, max(start, len(text) - _LONGEST_SIGN_OFF))
    if not sign_off or (sign_off["name"] and not sign_off["name"].istitle()):
        return Message(start, len(text))
    return Message(start, sign_off.start(), sign_off["name"] or "")


def without_courtesy(text: str) -> str:
    """Text that is nothing else stays whole, since an agent may have a tool for it."""
    if not (_CUE.search(text.lower()) or _GREETING.match(text)):
        return text
    message = message_in(text)
    rest = _PLEASE_WORD.sub("", text[message.start : message.end]).strip(" ,\n")
    return rest if any(map(str.isalnum, rest)) else text


def as_imperative(text: str) -> str:
    """Takes lower case. "Could you cancel my order?" and "I'd like to cancel the order" give "cancel order"."""
    text = _CAN_I_HAVE.sub(r" i want \1.", _CAN_YOU.sub(r" \1.", text))
    return _ARTICLE.sub("", _WISH_FOR.sub("i want ", _WISH_TO.sub(" ", text)))


def is_farewell(text: str) -> bool:
    """Whether a message only thanks, takes leave or calls the request off."""
    return len(text) < _LONGEST_SIGN_OFF and bool(_FAREWELL.fullmatch(text))
