"""The state compiler: from an `AgentState` to the little that the heads read, with trust zones apart."""

from dataclasses import dataclass
from functools import cached_property

from twogear.schemas.system1 import AgentState, Event
from twogear.system1.courtesy import without_courtesy
from twogear.system1.data.examples import Example
from twogear.system1.data.masking import encoder_text

MAX_CHARACTERS = 4096
"""No more than this of a request goes to the encoder. A longer one escalates."""
_MAX_EVENTS = 12


@dataclass(frozen=True)
class Compiled:
    """The user's words go to the encoder. A result gives its name, status and trusted fields, never its text."""

    request: str
    """The latest message that asks for something, else the objective. It keeps its real values."""
    earlier: list[str]
    """What the user said before the request, latest first."""
    answers: list[str]
    """What the user has said since, in order."""
    before: list[Event]
    """The recent events before the request, in order."""
    since: list[Event]
    """The recent events after it."""

    @property
    def is_follow_up(self) -> bool:
        return bool(self.since)

    @property
    def words(self) -> str:
        """The request and the answers to it, which arguments are read from."""
        return "\n".join([self.request, *self.answers])

    @cached_property
    def text(self) -> str:
        """The encoder's input."""
        return encoder_text(without_courtesy(self._latest))

    @property
    def text_with_courtesy(self) -> str:
        return encoder_text(self._latest)

    @property
    def _latest(self) -> str:
        return "\n".join([self.request, *self.answers[-1:]])[:MAX_CHARACTERS]


def compile_state(state: AgentState) -> Compiled:
    if not (events := state.recent_events):
        return Compiled(state.objective, [], [], [], [])
    said = {index: e.text for index, e in enumerate(events) if e.type == "user_message" and e.text}
    asking = [index for index, text in said.items() if text == state.objective or _is_request(events, index)]
    if asking:
        at, request = asking[-1], said[asking[-1]]
    elif said and not state.objective.strip():
        at, request = next(iter(said.items()))
    else:
        at, request = -1, state.objective
    earlier = [state.objective, *(text for index, text in said.items() if index < at)]
    return Compiled(
        request,
        [text for text in reversed(earlier) if text != request],
        [text for index, text in said.items() if index > at],
        events[: max(at, 0)][-_MAX_EVENTS:],
        events[at + 1 :],
    )


def _is_request(events: list[Event], index: int) -> bool:
    """Otherwise it is an answer: a single word or id, or the reply to a question of the agent's."""
    message, before = events[index].text or "", events[index - 1] if index else None
    prompted = before and before.type == "assistant_message" and "?" in (before.text or "?")
    # One that is too long to read must escalate, and not be passed over.
    return len(message) > MAX_CHARACTERS or (not prompted and len(message.split()) > 1)


def state_of(example: Example) -> AgentState:
    return example.state or AgentState(objective=example.text)


def compile_example(example: Example) -> Compiled:
    return compile_state(example.state) if example.state else Compiled(example.text, [], [], [], [])


def example_text(example: Example) -> str:
    """What the encoder reads of an example: the same as of that request in a job."""
    return compile_example(example).text


def is_follow_up(example: Example) -> bool:
    """Whether the example is of a step after the first. Those train the step head, not the tool head."""
    return compile_example(example).is_follow_up
