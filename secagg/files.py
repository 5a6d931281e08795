"""Files that only their owner may read."""

import os
from pathlib import Path
from typing import TypeVar

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from secagg.errors import InputError

K = TypeVar("K")


def create_private(path: Path, content: bytes) -> None:
    """Mode 0600 from the first byte. Never overwrites."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_private_key(path: Path, key: PrivateKeyTypes) -> None:
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    create_private(path, pem)


def read_private_key(path: Path, kind: type[K]) -> K:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot read the private key {path}: {error}") from None
    if not isinstance(key, kind):
        raise InputError(f"{path} does not hold an {kind.__name__}")
    return key
