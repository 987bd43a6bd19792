"""What System 1 reads of a state."""

import re
import unicodedata

from twogear.engine.contracts import AgentState

_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
_IDENTIFIER = re.compile(r"(?<![\w-])#?(?=[\w-]*\d\d)[\w-]+", re.ASCII)


def request_of(state: AgentState) -> str:
    """The user's latest words."""
    messages = [event.text for event in state.recent_events if event.type == "user_message" and event.text]
    return messages[-1] if messages else state.objective


def is_follow_up(state: AgentState) -> bool:
    """Whether anything has happened since the objective was given. The head knows first steps only."""
    return any(event.type != "user_message" or event.text != state.objective for event in state.recent_events)


def encoder_text(text: str) -> str:
    """Level out values. Two requests about one order would else look alike, whatever they ask for."""
    text = _EMAIL.sub("email", unicodedata.normalize("NFKC", text))
    return " ".join(_IDENTIFIER.sub("#", text).split())
