"""What the members of one cluster share, and show to each other."""

import datetime
import secrets
from dataclasses import dataclass

PEER_NAME = "baton-member"  # every member's name in the certificate, whatever its address


@dataclass(frozen=True, repr=False)
class Certificate:
    """Both are in PEM."""

    chain: bytes
    key: bytes


@dataclass(frozen=True, repr=False)
class Trust:
    """The default is for services in a bare process, and lets every caller in."""

    secret: str = ""
    certificate: Certificate | None = None  # for mutual TLS; it is its own authority

    @classmethod
    def mint(cls, tls: bool) -> "Trust":
        return cls(secrets.token_hex(), _self_signed() if tls else None)


def _self_signed() -> Certificate:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, PEER_NAME)])
    start, end = now - datetime.timedelta(days=1), now + datetime.timedelta(days=3650)  # it ends with the cluster
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), start, end)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(PEER_NAME)]), critical=False)
    pem = serialization.Encoding.PEM
    return Certificate(
        builder.sign(key, hashes.SHA256()).public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
