"""Settings from the environment, read once at start-up."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from twogear.engine.errors import ConfigError


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twogear"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TWOGEAR_", env_ignore_empty=True, frozen=True)

    home: Path = Path(".twogear")
    cache: Path = Field(default_factory=_default_cache)
    url: str | None = None
    api_key: str | None = Field(default=None, repr=False)
    database_url: str | None = Field(default=None, repr=False)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    backend: Literal["onnx", "onnx-fp32", "torch"] = "onnx"
    """Where and how System 1's encoder runs."""
    decisions_listen: str | None = None
    decisions_advertise: str | None = None
    """Where a decision worker listens, and where job workers reach it: HOST, HOST:PORT or :PORT."""
    signing_key: Path | None = None
    """Signs audit exports. Unset: a key that is made in the home on first use."""
    rate_limit: float = Field(default=1000, gt=0)
    """Requests a second, for each key and API process."""
    metrics_port: int | None = Field(default=None, ge=1, le=65535)
    metrics_host: str = "127.0.0.1"
    """Where `serve` and `worker` answer probes and Prometheus, with no key."""
    log_format: Literal["text", "json"] = "text"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] | None = (
        None
    )
    """Unset: `info` for JSON, and `warning` for text."""
    oidc_issuer: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: str | None = Field(default=None, repr=False)
    oidc_roles_claim: str = "roles"
    oidc_tenant_claim: str = "tenant"
    """Company sign-in to the console, by OpenID Connect. An issuer turns it on."""
    temporal_address: str | None = None
    temporal_namespace: str = "default"
    temporal_api_key: str | None = Field(default=None, repr=False)
    temporal_tls: bool | None = None
    """Unset: on when an API key or any TLS file is given."""
    temporal_tls_ca: Path | None = None
    temporal_tls_cert: Path | None = None
    temporal_tls_key: Path | None = None


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors()[0]
        name = f"TWOGEAR_{first['loc'][0]}".upper()
        raise ConfigError(f"{name} is wrong: {first['msg']}. Correct it, or unset it.") from None
