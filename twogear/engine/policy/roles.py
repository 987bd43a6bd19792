"""Who is asking, and what they may do."""

from dataclasses import dataclass
from typing import Literal

from twogear.engine.errors import Forbidden

ADMIN = "admin"
"""Manages one tenant: its keys, its kill switch, erasure."""
OPERATOR = "operator"
"""Manages the installation: every tenant's keys and switches, policy, the catalog."""
EVERY_ROLE = "*"

Only = Literal["read", "calls"]


@dataclass(frozen=True)
class Principal:
    tenant: str
    name: str
    roles: frozenset[str] = frozenset()
    local: bool = False
    """The local stack's own key. One person plays every part there, so it may approve what it started."""
    only: Only | None = None
    """Confines a key to some routes. The API enforces it when it authenticates a request."""

    def has(self, role: str) -> bool:
        return bool(self.roles & {role, EVERY_ROLE}) or (role == ADMIN and OPERATOR in self.roles)

    def require(self, role: str, to: str) -> None:
        if not self.has(role):
            raise Forbidden(f"The key {self.name!r} may not {to}. Use a key with the role {role!r}.")

    def require_authority_over(self, tenant: str | None, to: str) -> None:
        self.require(ADMIN if tenant == self.tenant else OPERATOR, to)
