"""A certificate authority. Certificates admit a node to the network; they authorise nothing."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from secagg.files import write_private_key

_CLOCK_SKEW = timedelta(minutes=5)


@dataclass(frozen=True)
class Credentials:
    """A folder with one party's TLS key, its certificate, and the CA that it trusts."""

    home: Path

    @property
    def key(self) -> Path:
        return self.home / "tls.key"

    @property
    def certificate(self) -> Path:
        return self.home / "tls.crt"

    @property
    def authority(self) -> Path:
        return self.home / "ca.crt"


@dataclass(frozen=True)
class Authority:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls, name: str, days: int = 3650) -> Self:
        key = _new_key()
        certificate = (
            _builder(name, key.public_key(), days, signs_certificates=True)
            .issuer_name(_subject(name))
            .sign(key, hashes.SHA256())
        )
        return cls(key, certificate)

    def issue(
        self, name: str, key: ec.EllipticCurvePublicKey, hosts: Sequence[str] = (), days: int = 90
    ) -> x509.Certificate:
        """A server's certificate if it has `hosts`, else a node's. Neither works as the other."""
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        builder = (
            _builder(name, key, days, signs_certificates=False)
            .issuer_name(self.certificate.subject)
            .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
            .add_extension(issuer, critical=False)
        )
        if hosts:
            names = x509.SubjectAlternativeName(map(_host, hosts))
            builder = builder.add_extension(names, critical=False)
        return builder.sign(self.key, hashes.SHA256())

    def enrol(self, home: Path, name: str, hosts: Sequence[str] = ()) -> Credentials:
        """Make a key and its certificate, for a party on the CA's own machine."""
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        credentials, key, pem = Credentials(home), _new_key(), serialization.Encoding.PEM
        write_private_key(credentials.key, key)
        certificate = self.issue(name, key.public_key(), hosts)
        credentials.certificate.write_bytes(certificate.public_bytes(pem))
        credentials.authority.write_bytes(self.certificate.public_bytes(pem))
        return credentials


def _new_key() -> ec.EllipticCurvePrivateKey:
    # P-256 serves both TLS and Flower's node identity.
    return ec.generate_private_key(ec.SECP256R1())


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    name: str, key: ec.EllipticCurvePublicKey, days: int, *, signs_certificates: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(signs_certificates, 0 if signs_certificates else None)
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
