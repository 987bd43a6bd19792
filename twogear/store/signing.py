"""Private keys on disk."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from twogear.engine.errors import ConfigError
from twogear.engine.signatures import Signer, new_private_key

_REMEDY = "Name an unencrypted Ed25519 key in PEM form: `openssl genpkey -algorithm ed25519` makes one."


def load_signer(path: Path, *, create: bool = False) -> Signer:
    try:
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # A link appears whole or not at all, and of two processes only the first makes it.
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
                draft.write(new_private_key())
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        return Signer(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"The signing key {path} cannot be used: {error.strerror}. {_REMEDY}") from None
    except ValueError:
        raise ConfigError(f"{path} is not a signing key. {_REMEDY}") from None
