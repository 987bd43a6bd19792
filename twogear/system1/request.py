"""What System 1 reads of a state."""

from twogear.engine.contracts import AgentState
from twogear.system1.masking import encoder_text as encoder_text


def request_of(state: AgentState) -> str:
    """The user's latest words."""
    messages = [event.text for event in state.recent_events if event.type == "user_message" and event.text]
    return messages[-1] if messages else state.objective


def is_follow_up(state: AgentState) -> bool:
    """Whether anything has happened since the objective was given. The head knows first steps only."""
    return any(event.type != "user_message" or event.text != state.objective for event in state.recent_events)
