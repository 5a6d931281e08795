"""Sealing key shares to a key holder: HPKE with ML-KEM-768 and X25519."""

import secrets
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

from secagg.errors import VerificationError

_KEM = hpke.KEM.MLKEM768_X25519
_SUITE = hpke.Suite(_KEM, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_MLKEM_SEED_BYTES, _X25519_BYTES, _TAG_BYTES = 64, 32, 16
PUBLIC_BYTES = 1184 + _X25519_BYTES
OVERHEAD_BYTES = _KEM.enc_length() + _TAG_BYTES


def new_secret() -> bytes:
    return secrets.token_bytes(_MLKEM_SEED_BYTES + _X25519_BYTES)


class OpeningKey:
    """A holder's key for one run. Others seal to `public`."""

    def __init__(self, secret: bytes) -> None:
        lattice = mlkem.MLKEM768PrivateKey.from_seed_bytes(secret[:_MLKEM_SEED_BYTES])
        curve = x25519.X25519PrivateKey.from_private_bytes(secret[_MLKEM_SEED_BYTES:])
        self._key = hpke.MLKEM768X25519PrivateKey(lattice, curve)
        self.public = (
            lattice.public_key().public_bytes_raw() + curve.public_key().public_bytes_raw()
        )

    def open(self, sealed: bytes, context: bytes) -> bytes:
        try:
            return _SUITE.decrypt(sealed, self._key, info=context)
        except (InvalidTag, ValueError):
            raise VerificationError("a sealed share does not open") from None


def seal(plaintext: bytes, public: bytes, context: bytes) -> bytes:
    try:
        return _SUITE.encrypt(plaintext, _parse_public(public), info=context)
    except ValueError:
        raise VerificationError("a key holder's encryption key is malformed") from None


def check_public(public: bytes) -> None:
    """Raise unless shares can be sealed to this key."""
    seal(b"", public, b"")


@lru_cache(maxsize=64)
def _parse_public(public: bytes) -> hpke.MLKEM768X25519PublicKey:
    return hpke.MLKEM768X25519PublicKey(
        mlkem.MLKEM768PublicKey.from_public_bytes(public[:-_X25519_BYTES]),
        x25519.X25519PublicKey.from_public_bytes(public[-_X25519_BYTES:]),
    )
