"""What a tool's schema says about each parameter, and which mentions could be its value."""

import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from typing import Any

from twogear.engine import canonical
from twogear.engine.arguments.dates import read_date, write_date
from twogear.engine.arguments.forms import Form, Unfit, convert, forms_of, items_of, options_of
from twogear.engine.arguments.mentions import Mention
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.arguments.words import Unit, units_in, words_of

_IDENTIFIERS = {"id", "number", "code", "sku", "key", "reference", "ref", "zip", "version"}


@dataclass(frozen=True)
class Parameter:
    name: str
    description: str
    forms: list[Form]
    required: bool

    @cached_property
    def words(self) -> list[str]:
        return words_of(self.name)

    @cached_property
    def is_list(self) -> bool:
        return {form.get("type") for form in self.forms} - {"null"} == {"array"}

    @cached_property
    def item_forms(self) -> list[Form]:
        """The forms of one value."""
        return items_of(self.forms) if self.is_list else [f for f in self.forms if f.get("type") != "null"]

    @cached_property
    def options(self) -> list[Any]:
        return [option for option in options_of(self.item_forms) if option is not None]

    @cached_property
    def pattern(self) -> str | None:
        return next((form["pattern"] for form in self.item_forms if "pattern" in form), None)

    @cached_property
    def kind(self) -> str:
        types = {form.get("type", "string") for form in self.item_forms}
        formats = {form.get("format") for form in self.item_forms}
        if self.options:
            return "option"
        if "string" not in types:
            return "number" if types & {"integer", "number"} else "boolean" if "boolean" in types else "other"
        if "date-time" in formats:
            return "moment"
        if "date" in formats or "date" in self.words or "yyyy" in self.description.casefold():
            return "date"
        if (
            "email" in formats
            or self.words[-1:] == ["email"]
            or "email address" in self.description.casefold()
        ):
            return "email"
        return "url" if "uri" in formats or "url" in self.words else "text"

    @cached_property
    def is_typed(self) -> bool:
        """Whether the schema itself asks for a number or a date, and its name does not merely suggest one."""
        dated = any(form.get("format") == "date" for form in self.item_forms)
        return self.kind == "number" or dated or "yyyy" in self.description.casefold()

    @cached_property
    def is_identifier(self) -> bool:
        return bool(_IDENTIFIERS.intersection(self.words[-1:]))

    @cached_property
    def units(self) -> set[Unit]:
        return units_in(self.name) or units_in(self.description)

    def could_take(self, mention: Mention) -> bool:
        """By its kind alone. `value_of` may still refuse it."""
        match self.kind:
            case "number":
                return mention.kind == "number" or (mention.kind == "numbers" and self.is_list)
            case "text" if self.pattern:
                return not argument_fault(
                    {"_": mention.text}, {"properties": {"_": {"pattern": self.pattern}}}
                )
            case "text" if self.is_identifier:
                plain_number = mention.kind == "number" and mention.text.isalnum() and not mention.unit
                return mention.kind in ("quoted", "code") or (plain_number and mention.text[0].isdigit())
            case "text":
                return mention.kind in ("quoted", "code", "name", "email", "url")
        return mention.kind == self.kind

    def value_of(self, mention: Mention, today: date | None) -> Any:
        if mention.kind == "numbers":
            return [convert(part.strip(), self.item_forms) for part in mention.text[1:-1].split(",")]
        value: Any = mention.text
        if self.kind == "number":
            value = self._amount(mention)
        elif self.kind == "date":
            if (day := read_date(mention.text, today)) is None:
                raise Unfit("ambiguous_argument")
            value = write_date(day, self.description)
        return [value] if self.is_list else value

    def _amount(self, mention: Mention) -> int | float:
        number, unit = mention.number, mention.unit
        if number is None:
            raise Unfit("invalid_argument")
        alike = {own for own in self.units if unit and own[0] == unit[0]}
        cents = ("money", "cent")
        if (alike and unit not in alike) or (cents in self.units) != (unit == cents):
            raise Unfit("invalid_argument")
        if unit and unit[0] == "share":
            # 5% is 5 to one tool and 0.05 to another, so the schema has to say which.
            if re.search(r"(?i)decimal|fraction|\b0 (?:and|to) 1\b", self.description):
                number /= Decimal(100)
            elif not alike:
                raise Unfit("ambiguous_argument")
        return (
            int(number) if number == int(number) and abs(number) < 10**15 else canonical.number(str(number))
        )


def parameter_of(name: str, schema: Form) -> Parameter:
    own = schema.get("properties", {}).get(name)
    description = own.get("description", "") if isinstance(own, dict) else ""
    return Parameter(name, str(description), forms_of(own, schema), name in schema.get("required", []))


def parameters_of(schema: Form) -> dict[str, Parameter]:
    names = dict.fromkeys([*schema.get("properties", {}), *schema.get("required", [])])
    return {name: parameter_of(name, schema) for name in names}
