"""What the two APIs have in common."""

from dataclasses import dataclass
from typing import Any, Protocol

Item = dict[str, Any]
"""A message of Chat Completions, or an item of Responses."""

CUT_SHORT = "It was cut off at the limit on output tokens. Be briefer, or make fewer calls at once."
DECLINED = "It was a refusal, or was withheld by a content filter."


class Malformed(Exception):
    """A reply that cannot be used. The message is for the planner."""


@dataclass(frozen=True)
class CallFields:
    """A call within a list of items. Providers nest the id and the function differently."""

    holder: Item
    id_key: str
    function: Item
    """Has `name` and `arguments`."""

    @property
    def id(self) -> Any:
        return self.holder.get(self.id_key)


class Dialect(Protocol):
    name: str
    path: str
    cap_keys: tuple[str, ...]
    """Names for the output cap, the preferred one first."""
    usage_keys: tuple[str, str]

    def body(self, items: list[Item], functions: list[Item]) -> dict[str, Any]: ...

    def calls(self, calls: list[tuple[str, str, str]]) -> list[Item]:
        """The items in which the model makes these calls, each an id, a name and JSON text."""

    def result(self, call_id: str, text: str) -> Item: ...

    def read(self, body: dict[str, Any]) -> tuple[list[Item], str]:
        """A reply's items, as they must be sent back, and its text. Raises Malformed."""

    def calls_in(self, items: list[Item]) -> list[CallFields]: ...


def objects(value: Any, what: str) -> list[Item]:
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise Malformed(f"Its {what} was not a list of objects.")
    return value


def text_of(content: Any) -> str:
    """The text of a message, without any parts that hold reasoning."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = objects(content, "content")
    if any(part.get("type") == "refusal" for part in parts):
        raise Malformed(DECLINED)
    texts = [part.get("text") for part in parts if part.get("type") in ("text", "output_text")]
    if not all(isinstance(text, str) for text in texts):
        raise Malformed("Its text was not a string.")
    return "".join(map(str, texts))


def without_nulls(item: Item) -> Item:
    """Servers write unset fields as null, and then refuse them as input."""
    return {key: value for key, value in item.items() if value is not None}
