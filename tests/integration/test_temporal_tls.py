"""The real Temporal server, behind a proxy that asks for mutual TLS."""

import asyncio
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from temporalio.client import Client

from twogear import temporal
from twogear.engine.errors import ConfigError, Unavailable
from twogear.settings import Settings


def self_signed(folder):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.now(UTC), timedelta(days=1)
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    named = unsigned.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(named.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "cert.pem", folder / "key.pem"


async def test_temporal_is_reached_over_mutual_tls_with_an_api_key(services, tmp_path):
    cert, key = self_signed(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    tls.load_cert_chain(cert, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.set_alpn_protocols(["h2"])

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection(
            *services.temporal_address.split(":")
        )
        await asyncio.gather(pipe(reader, upstream_writer), pipe(upstream_reader, writer))

    proxy = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=tls)
    address = f"localhost:{proxy.sockets[0].getsockname()[1]}"
    trusting = {"temporal_tls_ca": cert, "temporal_api_key": "the key"}

    client = await temporal.connect(
        Settings(**trusting, temporal_tls_cert=cert, temporal_tls_key=key), address
    )
    assert client.api_key == "the key"
    assert await temporal.answers(client, 30)
    with pytest.raises(Unavailable, match="TLS"):
        await temporal.connect(Settings(), address)
    with pytest.raises(ConfigError, match="or neither"):
        await temporal.connect(Settings(**trusting, temporal_tls_cert=cert), address)
    proxy.close()


async def test_readiness_is_asked_within_the_namespace(services):
    """Temporal Cloud's API keys may not call the health check, which would say yes here."""
    client = await Client.connect(services.temporal_address, namespace="missing")

    assert not await temporal.answers(client, 30)
