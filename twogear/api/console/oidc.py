"""Company sign-in by OpenID Connect. Authlib speaks the protocol; this module turns claims into rights."""

import asyncio
import base64
import hmac
import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.common.security import is_secure_transport
from authlib.integrations.starlette_client import OAuth
from cryptography.fernet import Fernet
from joserfc.errors import JoseError

from twogear import tls
from twogear.engine.errors import ConfigError, Forbidden, Unauthenticated, Unavailable
from twogear.engine.policy.roles import Principal
from twogear.engine.spec.fields import NAME_PATTERN
from twogear.faults import log
from twogear.settings import Settings
from twogear.store import keys, sign_ins
from twogear.store.database import NO_TENANT, Database
from twogear.store.sign_ins import Person

CHECK_EVERY = timedelta(minutes=5)
"""While a person only reads. Before each change that they make, the provider is always asked."""
_CLOCK_SKEW_SECONDS = 60
_TIMEOUT_SECONDS = 10
_PLAIN_HANDLE = re.compile(r"[!-~]{1,150}")


@dataclass
class _Session:
    """What it takes to ask the provider about a person again."""

    first: dict[str, Any]
    """The claims of the first ID token that a later one has to repeat."""
    token: dict[str, Any] = field(default_factory=dict)
    has_userinfo: bool = True
    signed: dict[str, Any] = field(default_factory=dict)
    """The tenant and role claims of the newest ID token."""
    signed_until: float = 0
    told_live: list[str] = field(default_factory=list)
    """Claims that userinfo has given. They are taken from it alone, so that one that it drops is gone."""


def _cipher(token: str) -> Fernet:
    """The key is in the browser's cookie, so a copy of the database opens nothing at the provider."""
    return Fernet(base64.urlsafe_b64encode(hmac.digest(token.encode(), b"provider", "sha256")))


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A name may be an address, as Auth0's are, or a path, as Keycloak's `realm_access.roles` is."""
    if name in claims:
        return claims[name]
    outer, _, inner = name.partition(".")
    return _claim(claims[outer], inner) if isinstance(claims.get(outer), Mapping) else None


def _names(value: Any) -> frozenset[str]:
    """`*`, the role that stands for all, is not a name."""
    listed = value if isinstance(value, list) else [value]
    return frozenset(each for each in listed if isinstance(each, str) and re.fullmatch(NAME_PATTERN, each))


def _handle(claims: Mapping[str, Any]) -> str:
    """An address that the provider has not verified could be anyone's."""
    email = claims.get("email") if claims.get("email_verified") in (True, "true") else None
    offered = (email, claims.get("preferred_username"), claims["sub"])
    return next((str(each) for each in offered if _PLAIN_HANDLE.fullmatch(str(each or ""))), "person")


@contextmanager
def _asking(doing: str) -> Iterator[None]:
    try:
        yield
    except (AuthlibBaseError, JoseError) as error:
        log.warning("Company sign-in failed while %s: %s", doing, error)
        raise Unauthenticated(
            "Your company's sign-in service did not confirm who you are. Sign in again. "
            "If this goes on, whoever runs Twogear will find the reason in its log."
        ) from None
    except (httpx2.HTTPError, ValueError) as error:
        log.warning("TWOGEAR_OIDC_ISSUER gave no usable answer while %s: %r", doing, error)
        raise Unavailable(
            "Your company's sign-in service cannot be reached, so nothing was done. Try again in a moment."
        ) from None


class Company:
    def __init__(self, settings: Settings, database: Database) -> None:
        issuer = settings.oidc_issuer or ""
        if not is_secure_transport(issuer):
            raise ConfigError(
                f"TWOGEAR_OIDC_ISSUER is {issuer!r}, which is no https address. "
                "Copy the `issuer` from your provider's /.well-known/openid-configuration."
            )
        if not settings.oidc_client_id:
            raise ConfigError(
                "TWOGEAR_OIDC_ISSUER is set without TWOGEAR_OIDC_CLIENT_ID. "
                "Register Twogear with your provider as a web application, and set the id that it gives."
            )
        self._database = database
        self._tenant_claim, self._roles_claim = settings.oidc_tenant_claim, settings.oidc_roles_claim
        self._provider: Any = OAuth().register(
            "company",
            client_id=settings.oidc_client_id,
            client_secret=settings.oidc_client_secret,
            server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "code_challenge_method": "S256",
                "timeout": _TIMEOUT_SECONDS,
                "verify": tls.trusted(),
            },
        )
        # A check holds a connection while the provider answers. A slow provider must not get them all.
        self._checks = asyncio.Semaphore(3)

    async def begin(self, redirect_uri: str) -> dict[str, str]:
        """The provider's `url`, and the `state`, `nonce` and `code_verifier` that the browser is to keep."""
        with _asking("reading the provider's configuration"):
            offered = (await self._provider.load_server_metadata()).get("scopes_supported", ())
            # Several providers give a claim only to those who ask for the scope of that name.
            optional = ("offline_access", self._roles_claim, self._tenant_claim)
            scope = " ".join(
                dict.fromkeys(["openid", "email", "profile", *filter(offered.__contains__, optional)])
            )
            return dict(await self._provider.create_authorization_url(redirect_uri, scope=scope))

    async def finish(self, code: str, *, redirect_uri: str, nonce: str, code_verifier: str) -> str:
        """Trade the provider's code for a sign-in's token."""
        with _asking("redeeming a code"):
            token = await self._provider.fetch_access_token(
                redirect_uri, code=code, code_verifier=code_verifier
            )
            signed = await self._provider.parse_id_token(token, nonce, leeway=_CLOCK_SKEW_SECONDS)
            if signed is None:
                raise AuthlibBaseError("the provider sent no ID token")
            session = _Session({name: signed[name] for name in ("iss", "sub", "aud", "nonce")})
            self._take(session, token, signed)
            live = await self._userinfo(session)
        session.has_userinfo = live is not None
        tenant, person = await self._rights(session, {**signed, **(live or {})})
        async with self._database.transaction(tenant) as connection:
            own = await sign_ins.begin(connection, tenant)
            await sign_ins.vouch(connection, own, person, self._sealed(own, session), CHECK_EVERY)
        return own

    async def confirm(self, own: str) -> Principal | None:
        """Ask the provider again. None, and the sign-in ends, if it no longer vouches for this person here."""
        with suppress(Unauthenticated, Forbidden):
            async with self._checks, self._database.transaction(sign_ins.tenant_of(own)) as connection:
                if (sealed := await sign_ins.lock_tokens(connection, own)) is None:
                    return None
                session = _Session(**json.loads(_cipher(own).decrypt(sealed)))
                claims = await self._claims_now(session)
                if sign_ins.tenant_of(own) in _names(_claim(claims, self._tenant_claim)):
                    person = self._person(session, claims)
                    return await sign_ins.vouch(
                        connection, own, person, self._sealed(own, session), CHECK_EVERY
                    )
        await sign_ins.end(self._database, own)
        return None

    async def _claims_now(self, session: _Session) -> dict[str, Any]:
        with _asking("confirming a sign-in"):
            if refresh_token := session.token.get("refresh_token"):
                token = await self._provider.fetch_access_token(
                    grant_type="refresh_token", refresh_token=refresh_token
                )
                signed = await self._provider.parse_refreshed_id_token(
                    token, session.first, leeway=_CLOCK_SKEW_SECONDS
                )
                self._take(session, token, signed)
            live = await self._userinfo(session) if session.has_userinfo else {}
        if live is None or (session.signed and time.time() > session.signed_until):
            raise Unauthenticated("The provider's word on this person has run out.")
        return {"sub": session.first["sub"], **session.signed, **live}

    def _take(self, session: _Session, token: Mapping[str, Any], signed: Mapping[str, Any] | None) -> None:
        session.token |= {name: token[name] for name in ("access_token", "refresh_token") if name in token}
        if signed:
            found = {name: _claim(signed, name) for name in (self._tenant_claim, self._roles_claim)}
            session.signed = {name: value for name, value in found.items() if value is not None}
            session.signed_until = signed["exp"]

    async def _userinfo(self, session: _Session) -> dict[str, Any] | None:
        """None if the provider has no such endpoint, or refuses the token."""
        if "userinfo_endpoint" not in await self._provider.load_server_metadata():
            return None
        token = {
            "token_type": "Bearer",
            "access_token": session.token["access_token"],
            "userinfo": session.first,
        }
        try:
            live = dict(await self._provider.userinfo(token=token))
        except httpx2.HTTPStatusError as error:
            if error.response.status_code in (400, 401, 403):
                return None
            raise
        given = {name for name in (self._tenant_claim, self._roles_claim) if _claim(live, name) is not None}
        session.told_live = sorted(given.union(session.told_live))
        session.signed = {
            name: value for name, value in session.signed.items() if name not in session.told_live
        }
        return live

    async def _rights(self, session: _Session, claims: Mapping[str, Any]) -> tuple[str, Person]:
        async with self._database.transaction(NO_TENANT) as connection:
            tenants = _names(_claim(claims, self._tenant_claim)).intersection(await keys.tenants(connection))
        if len(tenants) != 1:
            log.warning(
                "Company sign-in was refused: the claim %r (TWOGEAR_OIDC_TENANT_CLAIM) names %d tenants, not one.",
                *(self._tenant_claim, len(tenants)),
            )
            raise Forbidden(
                f"Your company account belongs to {'more than one' if tenants else 'no'} tenant here, so you "
                "were not signed in. Ask whoever runs Twogear to give it exactly one."
            )
        return next(iter(tenants)), self._person(session, claims)

    def _person(self, session: _Session, claims: Mapping[str, Any]) -> Person:
        roles = _names(_claim(claims, self._roles_claim))
        return Person(session.first["iss"], session.first["sub"], _handle(claims), roles)

    @staticmethod
    def _sealed(own: str, session: _Session) -> bytes:
        return _cipher(own).encrypt(json.dumps(asdict(session)).encode())
