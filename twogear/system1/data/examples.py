"""Labelled requests and states."""

import difflib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from twogear.engine.canonical import loads
from twogear.engine.errors import ConfigError
from twogear.engine.spec.agent import RISKS, Risk
from twogear.schemas.system1 import AgentState, Event
from twogear.system1.data.rows import BadRow, read_rows

_COLUMNS = ("text", "tool", "args", "risk", "after", "state")
_NO_TOOL = ("", "null", "none")


@dataclass(frozen=True)
class Example:
    text: str
    tool: str | None
    """None: no tool applies."""
    args: dict[str, Any] | None = None
    state: AgentState | None = None
    """The whole state, where the row gave one. `text` is then its objective."""
    risk: Risk | None = None
    """How risky this very call is, which may be more than its tool's class."""
    by_planner: bool = False
    """Whether the planner chose the call, and no person has confirmed it."""

    def row(self) -> dict[str, Any]:
        """What `example_from` reads back."""
        state = self.state and self.state.model_dump(mode="json", exclude_defaults=True, by_alias=True)
        optional = {
            "args": self.args,
            "state": state,
            "risk": self.risk,
            "by_planner": self.by_planner or None,
        }
        given = {key: value for key, value in optional.items() if value is not None}
        return {"text": self.text, "tool": self.tool} | given


def read_examples(
    path: Path,
    tools: Collection[str],
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> list[Example]:
    """`columns` gives the file's own name for any of ours."""
    if unknown := sorted((columns or {}).keys() - _COLUMNS):
        raise ConfigError(
            f"`system1.columns` has the key `{unknown[0]}`. Its keys are {', '.join(_COLUMNS)}, "
            "and its values the file's names, like {text: Subject}."
        )
    return read_rows(
        path, ("text", "tool"), lambda row: example_from(row, tools), columns=columns, encoding=encoding
    )


def example_from(row: dict[str, Any], tools: Collection[str]) -> Example:
    """Raises BadRow."""
    state = _whole_state(row)
    text = state.objective if state else _text(row)
    if "tool" not in row or not isinstance(row["tool"], str | None):
        raise BadRow("the row names no `tool`. Give a tool's name, or null if none applies.")
    if after := [_tool(name, tools) for name in _names(row.get("after"))]:
        state = state or AgentState(objective=text)
        results = [Event(type="tool_result", name=name, status="ok") for name in after]
        state = state.model_copy(update={"recent_events": [*state.recent_events, *results]})
    name = (row["tool"] or "").strip()
    tool = None if name not in tools and name.lower() in _NO_TOOL else _tool(name, tools)
    args = _object(row, "args", '{"order_id": "A-1042"}')
    return Example(text, tool, args, state, _risk(row.get("risk")), row.get("by_planner") is True)


def state_from(row: dict[str, Any]) -> AgentState:
    """A state, or a `text` row as one. Raises BadRow."""
    state = _whole_state(row) or AgentState(objective=_text(row))
    if "text" not in row and not row.get("state"):
        return state
    # Limits that stand beside a `text` or a `state` must not pass for none. A CSV cell is the row's own note.
    beside = _state_keys({key: value for key, value in row.items() if isinstance(value, dict | list)})
    if twice := sorted(beside.keys() & state.model_fields_set):
        raise BadRow(f"`{twice[0]}` is given both in `state` and beside it. Keep one.")
    return _validated(dict(state) | beside) if beside else state


def _text(row: dict[str, Any]) -> str:
    text = row.get("text")
    if not isinstance(text, str) or not text.strip():
        raise BadRow("the row has no `text` or `objective`. Write the request there, or delete the row.")
    return text.strip()


def _whole_state(row: dict[str, Any]) -> AgentState | None:
    # Beside a `text`, a column named `state` may well hold a place or a ticket's status.
    if "text" not in row or isinstance(row.get("state"), dict) or str(row.get("state")).startswith("{"):
        fields = _object(row, "state", '{"objective": "Where is my order?"}')
    else:
        fields = None
    if fields is None and "objective" in row and "text" not in row:
        fields = _state_keys(row)
    return None if fields is None else _validated(fields)


def _state_keys(row: dict[str, Any]) -> dict[str, Any]:
    """A near miss of `policy` must not pass for having none. Other keys are the row's own notes."""
    return {
        key: value
        for key, value in row.items()
        if key not in ("tool", "args", "risk", "after")
        and difflib.get_close_matches(key, AgentState.model_fields, n=1, cutoff=0.75)
    }


def _validated(fields: dict[str, Any]) -> AgentState:
    try:
        return AgentState.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        remedy = "Remove it, or correct its name" if first["type"] == "extra_forbidden" else "Correct it"
        field = ".".join(map(str, first["loc"]))
        raise BadRow(f"the state's `{field}` is wrong: {first['msg']}. {remedy}.") from None


def _names(after: Any) -> list[str]:
    names = after.replace(",", " ").split() if isinstance(after, str) else after or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise BadRow('`after` is not a list of tools. Write it like ["get_order"], or leave it out.')
    return names


def _tool(name: str, tools: Collection[str]) -> str:
    if name in tools:
        return name
    by_lower_case = {tool.lower(): tool for tool in tools}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)
    hint = f"The nearest is {by_lower_case[nearest[0]]!r}. " if nearest else ""
    raise BadRow(f"there is no tool named {name!r}. {hint}Correct the name, or list it under `tools`.")


def _risk(given: Any) -> Risk | None:
    if given is None or not (name := str(given).strip().lower()):
        return None
    for risk in RISKS:
        if risk == name:
            return risk
    raise BadRow(f"the `risk` {given!r} is none of {', '.join(RISKS)}. Choose one, or leave it out.")


def _object(row: dict[str, Any], key: str, sample: str) -> dict[str, Any] | None:
    value = row.get(key)
    with suppress(ValueError, RecursionError):
        value = loads(value.strip() or "null") if isinstance(value, str) else value
    if value is None or isinstance(value, dict):
        return value
    raise BadRow(f"`{key}` is not an object. Write it like {sample}, or leave it out.")
