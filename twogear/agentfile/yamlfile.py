"""Reading YAML 1.2, and so JSON too, into a `Document`."""

import re
import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner, ScannerError

from twogear.agentfile.document import Document, KeyPath
from twogear.agentfile.finding import variables_for
from twogear.engine.canonical import number
from twogear.engine.errors import ConfigError
from twogear.engine.limits import MAX_DEPTH
from twogear.textfiles import read_text

_STANDARD_TAG = "tag:yaml.org,2002:"
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ALIAS_ALLOWANCE = 1_000_000
"""Roughly how many characters aliases may add to a file."""
_WEIGHT_OF_A_VALUE = 20

# In `{key: ${NAME}}` YAML would take the reference's braces for its own. They are parsed as two
# noncharacters, which keeps every column where it was.
_REFERENCE = re.compile(r"\$\{([A-Za-z_][^{}\n]*)\}")
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_BRACES_BACK = str.maketrans(_OPEN + _CLOSE, "{}")

_QUOTE_THE_TEMPLATE = 'YAML takes {{ for a mapping. Put the value in quotes, like "{{context.id}}"'


class _Scanner(Scanner):
    def scan_to_next_token(self) -> Any:
        # YAML forbids tabs only as indentation, but ruamel stops at any tab between tokens.
        super().scan_to_next_token()
        while self.reader.peek() == "\t" and not self._is_indenting():
            self.reader.forward()
            super().scan_to_next_token()

    def scan_flow_scalar_non_spaces(self, double: Any, start_mark: Any) -> Any:
        try:
            return super().scan_flow_scalar_non_spaces(double, start_mark)
        except (ValueError, OverflowError):  # ruamel does not check the number in `\U...`.
            raise ScannerError(None, None, "an escape names no character", start_mark) from None

    def _is_indenting(self) -> bool:
        text, position = self.reader.buffer, self.reader.pointer
        before = text[text.rfind("\n", 0, position) + 1 : position]
        nothing_follows = re.compile(r"[ \t]*[#\n\0]").match(text, position)
        return not (self.flow_level or before.strip() or nothing_follows)


def read_yaml(path: Path) -> Document:
    text = read_text(path)
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    builder = _Builder(path, text, yaml)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = list(yaml.compose_all(_REFERENCE.sub(rf"${_OPEN}\1{_CLOSE}", text)))
    except MarkedYAMLError as error:
        raise builder.error(*_explain(error, builder.rows)) from None
    except ReaderError as error:
        raise builder.error(
            text.count("\n", 0, error.position),
            f"YAML does not allow the control character U+{error.character:04X}. Delete it",
        ) from None
    except RecursionError:
        raise builder.error(0, f"values are nested more than {MAX_DEPTH} levels deep. Flatten them") from None
    except AssertionError:  # How ruamel refuses a version that it does not know.
        raise builder.error(0, "this version of YAML is not supported. Remove the %YAML line") from None
    roots = [root for root in found if _tag(root) != "null"]
    if len(roots) > 1:
        raise builder.error(roots[1].start_mark.line, "a second document starts here. Remove the `---` above")
    builder.document.lines[()] = roots[0].start_mark.line + 1 if roots else 1
    builder.document.data = builder.value(roots[0], ()) if roots else None
    return builder.document


def _explain(error: MarkedYAMLError, rows: list[str]) -> tuple[int, str]:
    """The row of a syntax error, its cause and its remedy. The row is not quoted: it may hold a secret."""
    problem, context = str(error.problem).translate(_BRACES_BACK), error.context or ""
    row = min(error.problem_mark.line, len(rows) - 1)
    opened = error.context_mark.line if error.context_mark else row
    if "character '\\t'" in problem or (re.match(r" *\t", rows[row]) and "flow" not in context):
        return row, "YAML does not allow a tab as indentation. Indent with spaces"
    for near in range(max(min(opened, row - 1), 0), row + 1):
        if pasted := _pasted_fault(rows[near]):
            return near, pasted
    if "escape" in problem:
        return row, "a backslash in double quotes starts an escape. Put the value in single quotes"
    if re.search(r"^[^\"'#]*[:-] +\{\{", rows[row]):
        return row, _QUOTE_THE_TEMPLATE
    if "quoted scalar" in context:
        return opened, "a quote is not closed. Close it"
    if "flow" in context:
        where = "" if row == opened else f" before line {row + 1}"
        return opened, (
            f"a bracket is not closed{where}, or a comma is missing. "
            "Close it, and put quotes around any value that holds one of , [ ] { }"
        )
    if "simple key" in context:
        return opened, "this line is not `key: value`. Put a colon and a space after the key"
    if "undefined alias" in problem:
        return row, "no anchor has the name after this `*`. Define it above, or put the value in quotes"
    if "mapping values" in problem:
        return row, (
            "a key cannot start here. Check the indentation and the colon on the line above, "
            "or put quotes around a value that holds `: `"
        )
    return row, f"this is not valid YAML ({problem}). Check the indentation and the quotes here"


def _pasted_fault(row: str) -> str | None:
    """What comes along with text that was copied from a page or a chat."""
    if row.startswith("```"):
        return "this is a Markdown fence. Delete it, and the one at the other end"
    if row.lstrip().startswith("//"):
        return "`//` does not start a comment here. Use `#`"
    if space := re.match(r" *(?:-|[\w\"'-]+:)?([^\S \t])", row):
        return _special_space(space[1])
    return None


def _special_space(character: str) -> str:
    return f"this line has a special space (U+{ord(character):04X}). Type ordinary spaces"


def _tag(node: Node) -> str:
    return str(node.tag).removeprefix(_STANDARD_TAG)


def _text(node: ScalarNode) -> str:
    # JSON writes a character beyond U+FFFF as two escapes, which YAML leaves unjoined.
    joined: str = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return joined.translate(_BRACES_BACK)


class _Builder:
    def __init__(self, path: Path, text: str, yaml: YAML) -> None:
        self.document = Document(str(path), None, variables=variables_for(path))
        self.rows = text.split("\n")
        self._yaml = yaml
        self._allowance = _ALIAS_ALLOWANCE + _WEIGHT_OF_A_VALUE * len(text)

    def error(self, row: int, message: str) -> ConfigError:
        return ConfigError(f"{self.document.origin}:{row + 1}: {message}.")

    def _wrong(self, node: Node, message: str) -> ConfigError:
        return self.error(node.start_mark.line, message)

    def _spend(self, node: Node, depth: int) -> None:
        self._allowance -= _WEIGHT_OF_A_VALUE + len(node.value)
        if self._allowance < 0:
            raise self._wrong(node, "aliases repeat this value too many times. Use fewer aliases of aliases")
        if depth > MAX_DEPTH:
            raise self._wrong(
                node, f"this value holds itself, or is nested more than {MAX_DEPTH} levels deep. Flatten it"
            )

    def value(self, node: Node, path: KeyPath) -> Any:
        self._spend(node, len(path))
        if isinstance(node, MappingNode) and _tag(node) == "map":
            entries = self._entries(node, len(path)).items()
            return {name: self._child(value, (*path, name), key) for name, (key, value) in entries}
        if isinstance(node, SequenceNode) and _tag(node) == "seq":
            return [self._child(part, (*path, index), part) for index, part in enumerate(node.value)]
        if isinstance(node, ScalarNode) and _tag(node) in ("str", "timestamp", "value", "merge"):
            self._refuse_accidental_text(node)
            return _text(node)
        if _tag(node) == "null":
            return None
        if isinstance(node, ScalarNode) and _tag(node) in ("int", "float", "bool"):
            self.document.spellings[path] = node.value
            try:
                if _tag(node) == "float" and _JSON_NUMBER.fullmatch(node.value):
                    return number(node.value)
                return self._yaml.constructor.construct_object(node)
            except (YAMLError, ValueError, LookupError):
                return node.value
        raise self._wrong(node, "YAML tags are not supported. Remove the tag, or put the value in quotes")

    def _child(self, node: Node, path: KeyPath, starts_at: Node) -> Any:
        self.document.lines[path] = starts_at.start_mark.line + 1
        return self.value(node, path)

    def _entries(self, node: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._wrong(key, _QUOTE_THE_TEMPLATE)
            if _tag(key) == "merge":
                for base in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(base, MappingNode):
                        raise self._wrong(key, "`<<` merges mappings only. Give it the alias of one")
                    self._spend(base, depth + 1)
                    merged = self._entries(base, depth + 1) | merged
                continue
            self._spend(key, depth)
            self._refuse_accidental_text(key)
            if (name := _text(key)) in own:
                first = own[name][0].start_mark.line + 1
                raise self._wrong(key, f"the key `{name}` is given twice, first on line {first}. Keep one")
            own[name] = key, value
        return merged | own

    def _refuse_accidental_text(self, node: ScalarNode) -> None:
        """Unquoted values that are valid YAML, but cannot be what their writer meant."""
        if node.style:
            return
        if space := re.match(r"(?:[\w-]+:)?([^\S \t\n])", node.value):
            raise self._wrong(node, _special_space(space[1]))
        if re.fullmatch("[‘“„].*[’”“]", node.value):
            raise self._wrong(node, "YAML does not take curly quotes for quotes. Type straight ones")
        end = node.end_mark
        if end.line < len(self.rows) and re.match(r" +#\{\{", self.rows[end.line][end.column :]):
            raise self._wrong(node, "` #` starts a comment, which cuts this value short. Put it in quotes")
