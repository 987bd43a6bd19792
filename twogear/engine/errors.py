"""Faults. A refusal by the gate is a value, not one of these."""


class TwogearError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""

    code = "error"


class ConfigError(TwogearError):
    """A wrong agent file, setting or argument."""

    code = "invalid_configuration"


class SpecError(ConfigError):
    """A wrong entry in an agent's definition. `path` lets the loader name its line."""

    def __init__(self, path: tuple[str | int, ...], message: str) -> None:
        super().__init__(f"{'.'.join(map(str, path))}: {message}")
        self.path = path
        self.message = message


class Unavailable(TwogearError):
    """A service, program or model that cannot be reached."""

    code = "unavailable"


class InvalidRequest(TwogearError):
    code = "invalid_request"


class TooLarge(TwogearError):
    code = "too_large"


class RateLimited(TwogearError):
    code = "rate_limited"


class Unauthenticated(TwogearError):
    code = "unauthenticated"


class Forbidden(TwogearError):
    code = "forbidden"


class NotFound(TwogearError):
    code = "not_found"


class Conflict(TwogearError):
    code = "conflict"


class ToolError(Exception):
    """Raised by a tool to say that the call failed and changed nothing.

    The planner is told the message. Any other exception from a write leaves its outcome unknown.
    """
