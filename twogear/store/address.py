"""A Postgres address as libpq reads it, put into the terms of asyncpg, which knows only some of its parameters."""

import ipaddress
import os
import random
import re
import shlex
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlencode

import certifi

from twogear.engine.errors import ConfigError

_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<login>[^/]*)@)?(?P<hosts>[^/?]*)(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>\d*))?")

_WITHOUT_EFFECT = re.compile(
    # Twogear sets its own time limits and encoding, and finds a pooler by itself.
    r"keepalives\w*|tcp_user_timeout|client_encoding|pgbouncer|supa|connection_limit|pool_timeout"
    r"|gssencmode|gssdelegation|sslcompression|sslsni|sslcertmode|sslkeylogfile|(min|max)_protocol_version"
)
_PROTECTIONS = {
    "require_auth": "Use sslmode=verify-full, which proves the server before any password is sent",
    "requirepeer": "Protect the socket's folder instead",
    "sslcrldir": "Name one file with sslcrl",
    "oauth_issuer": "Sign in with a password or a certificate",
}


@dataclass(frozen=True)
class Address:
    urls: list[str]
    """One for each host, so that each gets its own time to answer."""
    connect_seconds: float
    place: str
    """For messages. It holds no password."""
    verifies_for_channel_binding: bool


def _wrong(cause: str) -> ConfigError:
    return ConfigError(f"TWOGEAR_DATABASE_URL {cause}.")


def _pairs(parts: list[str]) -> dict[str, str]:
    if not all("=" in part for part in parts):
        raise ValueError
    return {name: value for name, _, value in (part.partition("=") for part in parts)}


def _parameters(text: str) -> dict[str, str]:
    url = _URL.fullmatch(text)
    if url is None:
        if not re.match(r"\w+ *=", text):
            raise ValueError
        return _pairs(shlex.split(text))
    hosts = [host for part in url["hosts"].split(",") if (host := _HOST.fullmatch(part))]
    if len(hosts) <= url["hosts"].count(","):
        raise ValueError
    user, _, password = (url["login"] or "").partition(":")
    found = {
        "user": user,
        "password": password,
        "dbname": url["dbname"] or "",
        "host": ",".join(host["ipv6"] or host["name"] for host in hosts),
        "port": ",".join(host["port"] or "" for host in hosts),
    }
    found |= _pairs([part for part in (url["query"] or "").split("&") if part])
    return {unquote(name): unquote(value) for name, value in found.items()}


def _is_on_this_machine(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.startswith("/")


def _settle_tls(given: dict[str, str], hosts: list[str]) -> bool:
    """Returns whether the server's certificate is verified only because of `channel_binding`."""
    if given.pop("ssl", None) in ("true", "require") or given.pop("requiressl", None) == "1":
        given.setdefault("sslmode", "require")
    if given.get("gssencmode") == "require":
        raise _wrong("asks for GSS encryption, which Twogear's driver lacks. Use sslmode=verify-full")
    for name in ("sslmode", "sslrootcert"):
        if value := os.environ.get(f"PG{name.upper()}"):
            given.setdefault(name, value)
    binding = given.pop("channel_binding", "prefer")
    if binding not in ("disable", "prefer", "require"):
        raise _wrong(f"has channel_binding={binding}. Write disable, prefer or require")
    # The driver cannot bind channels. A verified certificate keeps out the same machine in the middle.
    instead = binding == "require" and not all(map(_is_on_this_machine, hosts))
    if instead:
        given.setdefault("sslrootcert", "system")
    if given.get("sslrootcert") == "system":
        given["sslrootcert"] = ssl.get_default_verify_paths().cafile or certifi.where()
        given["sslmode"] = "verify-full"
    elif instead and not given.get("sslmode", "").startswith("verify-"):
        given["sslmode"] = "verify-ca"
    if given.get("sslmode") == "require" or given.get("sslmode", "").startswith("verify-"):
        for name in ("sslrootcert", "sslcert", "sslkey", "sslcrl"):
            if name in given and not Path(given[name]).is_file():
                raise _wrong(f"has {name}={given[name]}, but there is no such file. Correct the path")
    return instead


def parse(text: str) -> Address:
    try:
        given = {name: value for name, value in _parameters(text.strip()).items() if value}
        seconds = float(given.pop("connect_timeout", 0))
        names = given.pop("host", "")
        numeric = given.pop("hostaddr", names)
        # A certificate is checked against the name that the driver connects to.
        hosts = (names if names and given.get("sslmode") == "verify-full" else numeric).split(",")
        ports = [port and str(int(port)) for port in given.pop("port", "").split(",")]
        places = list(zip(hosts, ports * len(hosts) if len(ports) == 1 else ports, strict=True))
    except ValueError:
        raise _wrong(
            "is not a Postgres address. Write it as postgresql://user:password@host:port/database, "
            "with any / or % in the password as %2F or %25"
        ) from None
    for name in _PROTECTIONS.keys() & given.keys():
        raise _wrong(f"has {name}, which Twogear's driver cannot enforce. {_PROTECTIONS[name]}")
    for_binding = _settle_tls(given, hosts)
    given.setdefault("application_name", given.pop("fallback_application_name", "twogear"))
    if given.pop("load_balance_hosts", None) == "random":
        random.shuffle(places)
    if len(places) > 1:
        given.setdefault("target_session_attrs", "read-write")
    # What asyncpg does not know, it sends as a server setting, and Postgres names one that is mistyped.
    kept = {name: value for name, value in given.items() if not _WITHOUT_EFFECT.fullmatch(name)}
    urls = []
    for host, port in places:
        own = {"host": f"[{host}]" if ":" in host and host[0] != "/" else host, "port": port}
        urls.append("postgresql://?" + urlencode(kept | {k: v for k, v in own.items() if v}, quote_via=quote))
    place = ", ".join(":".join(filter(None, each)) for each in places) or "its socket"
    return Address(urls, seconds if seconds > 0 else 5, place, for_binding)
