"""How the agent file says where an argument comes from."""

from twogear.engine.fields import Regex, Spec


class Pattern(Spec):
    """Extracts an argument from the user's text: the first group if there is one, else the match."""

    pattern: Regex


Binding = Pattern | str | bool | int | float
"""Where System 1 gets an argument: a pattern, a `{{template}}` over `context` or `results`, or a constant."""
