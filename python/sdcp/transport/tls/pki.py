"""A small certificate authority. Any other will do, if it writes the same two URI SANs."""

import ipaddress
import os
import secrets
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sdcp.errors import SdcpError
from sdcp.transport.tls.credentials import (
    ROLE_URN,
    ROLES,
    Credentials,
    check_dates,
    read_certificates,
    read_key,
)
from sdcp.transport.tls.revocation import read_lists
from sdcp.transport.uris import address, normalise

_CA_DAYS = 3650
_CLOCK_SKEW = timedelta(hours=1)
_CA_NAME = "sdcp authority"

_SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


def init_ca(dir: Path | str) -> None:
    """Writes `ca.crt` and `ca.key`. Never replaces an authority."""
    cert_path, key_path = Path(dir, "ca.crt"), Path(dir, "ca.key")
    for path in (cert_path, key_path):
        if os.path.lexists(path):
            raise SdcpError(f"{path} already exists; remove it to start a new authority")
    key = ec.generate_private_key(ec.SECP256R1())
    # Distinct names let two authorities share a trust file while one replaces the other.
    name = _name(f"{_CA_NAME} {secrets.token_hex(4)}")
    certificate = (
        _builder(name, key, _CA_DAYS, is_ca=True).issuer_name(name).sign(key, hashes.SHA256())
    )
    _write(key_path, _pem(key), 0o600, replace=False)
    _write(cert_path, certificate.public_bytes(Encoding.PEM), 0o644, replace=False)


def renew_ca(dir: Path) -> bool:
    """Signs an authority that `init_ca` made again, with new dates. False for any other.

    Its key and name stay, so what it has issued stays valid.
    """
    ca, key = _authority(dir)
    if ca.issuer != ca.subject or not ca.subject.rfc4514_string().startswith(f"CN={_CA_NAME} "):
        return False
    builder = _builder(ca.subject, key, _CA_DAYS, is_ca=True).issuer_name(ca.subject)
    pem = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    others = (each.public_bytes(Encoding.PEM) for each in read_certificates(dir / "ca.crt")[1:])
    _write(dir / "ca.crt", b"".join([pem, *others]), 0o644, replace=True)
    return True


def revoke(dir: Path, certificates: Sequence[Path]) -> Path:
    """Adds certificates to the authority's list, `ca.crl`, and returns its path."""
    (ca, key), path, now = _authority(dir), dir / "ca.crl", datetime.now(UTC)
    earlier = read_lists(path, [ca]) if path.exists() else []
    entries = {entry.serial_number: entry for each in earlier for entry in each}
    for file in certificates:
        certificate = read_certificates(file)[0]
        if certificate.issuer != ca.subject or certificate.subject == ca.subject:
            raise SdcpError(f"{file} is not a certificate that the authority in {dir} has issued")
        entry = x509.RevokedCertificateBuilder(certificate.serial_number, now).build()
        entries.setdefault(entry.serial_number, entry)
    end = now + timedelta(days=_CA_DAYS)
    builder = x509.CertificateRevocationListBuilder(
        ca.subject, now - _CLOCK_SKEW, end, revoked_certificates=list(entries.values())
    )
    authority = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    builder = builder.add_extension(authority, critical=False)
    builder = builder.add_extension(x509.CRLNumber(len(entries)), critical=False)
    _write(path, builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM), 0o644, replace=True)
    return path


def _authority(dir: Path | str) -> tuple[x509.Certificate, _SigningKey]:
    ca_path, key_path = Path(dir, "ca.crt"), Path(dir, "ca.key")
    ca = read_certificates(ca_path)[0]
    key = read_key(key_path, ca, ca_path)
    if not isinstance(key, _SigningKey):
        raise SdcpError(f"{key_path} is neither an ECDSA nor an RSA key")
    return ca, key


def issue(
    dir: Path | str, role: str, uri: str, out_prefix: Path | str, days: int = 365
) -> Credentials:
    """Writes or replaces PREFIX.crt and PREFIX.key, good for both ends of a connection."""
    if role not in ROLES:
        raise SdcpError(f"unknown role {role!r}; the roles are {', '.join(ROLES)}")
    if not 1 <= days <= _CA_DAYS:
        raise SdcpError(f"a certificate lasts from 1 to {_CA_DAYS} days, not {days}")
    try:
        uri = normalise(uri)
    except ValueError as error:
        raise SdcpError(f"the base URI {error}") from None
    ca_path, ca_key_path = Path(dir, "ca.crt"), Path(dir, "ca.key")
    issued = Credentials(ca_path, Path(f"{out_prefix}.crt"), Path(f"{out_prefix}.key"))
    if issued.key.resolve() == ca_key_path.resolve():
        raise SdcpError(f"the prefix {out_prefix} would overwrite the authority's own files")
    ca, ca_key = _authority(dir)
    check_dates(ca, ca_path)

    key = ec.generate_private_key(ec.SECP256R1())
    names = [*map(x509.UniformResourceIdentifier, (ROLE_URN + role, uri)), _host_name(uri)]
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    authority = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    certificate = (
        _builder(_name(f"sdcp {role}"), key, days, is_ca=False)
        .issuer_name(ca.subject)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .add_extension(authority, critical=False)
        .sign(ca_key, hashes.SHA256())
    )
    _write(issued.key, _pem(key), 0o600, replace=True)
    _write(issued.cert, certificate.public_bytes(Encoding.PEM), 0o644, replace=True)
    return issued


def _builder(
    subject: x509.Name, key: _SigningKey, days: int, *, is_ca: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host_name(uri: str) -> x509.GeneralName:
    host, _ = address(uri)
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _write(path: Path, data: bytes, mode: int, *, replace: bool) -> None:
    """Writes a file atomically, since a running role may read it at any moment."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            staged = Path(private, path.name)
            staged.write_bytes(data)
            staged.chmod(mode)
            (os.replace if replace else os.link)(staged, path)
    except OSError as error:
        raise SdcpError(f"cannot write {path}: {error.strerror}") from None
