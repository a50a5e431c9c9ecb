"""A role's certificate files, the TLS contexts made of them, and who a certificate names."""

import logging
import os
import ssl
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeVar, get_args

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from sdcp.errors import SdcpError
from sdcp.transport.base import Identity, Role
from sdcp.transport.uris import normalise

ROLES: tuple[Role, ...] = get_args(Role)
ROLE_URN = "urn:sdcp:role:"

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class _Loaded(NamedTuple):
    identity: Identity
    server: ssl.SSLContext
    client: ssl.SSLContext


@dataclass
class _Cache:
    stamp: object = None
    loaded: _Loaded | None = None


@dataclass(frozen=True)
class Credentials:
    """PEM files, read on first use and again whenever they change.

    Only the first use can fail. Later, a bad set of files is logged and the last good set stays
    in use, because a renewal replaces certificate and key at different moments.
    """

    ca: Path
    cert: Path
    key: Path
    _cache: _Cache = field(default_factory=_Cache, init=False, repr=False, compare=False)

    def __reduce__(self) -> tuple[type["Credentials"], tuple[Path, Path, Path]]:
        return Credentials, (self.ca, self.cert, self.key)  # contexts cannot be pickled

    @property
    def identity(self) -> Identity:
        return (self._cache.loaded or self._current()).identity

    def server_context(self) -> ssl.SSLContext:
        return self._current().server

    def client_context(self) -> ssl.SSLContext:
        return self._current().client

    def _current(self) -> _Loaded:
        cache = self._cache
        stamp = [_stamp(path) for path in (self.ca, self.cert, self.key)]
        if cache.loaded is None:
            cache.loaded = self._load()
        elif stamp != cache.stamp:
            try:
                loaded = self._load()
                if loaded.identity != cache.loaded.identity:
                    raise SdcpError(f"{self.cert} now names another role or URI")
                cache.loaded = loaded
            except SdcpError as error:
                _log.warning("keeping the previous certificate: %s", error)
        cache.stamp = stamp
        return cache.loaded

    def _load(self) -> _Loaded:
        roots, chain = read_certificates(self.ca), read_certificates(self.cert)
        read_key(self.key, chain[0], self.cert)
        for certificate in chain:
            check_dates(certificate, self.cert)
        issuers = [root for root in roots if any(_issued_by(link, root) for link in chain)]
        if not issuers:
            raise SdcpError(f"{self.cert} was not issued by the authority in {self.ca}")
        check_dates(max(issuers, key=lambda root: root.not_valid_after_utc), self.ca)
        try:
            names = chain[0].extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            identity = identify(names.get_values_for_type(x509.UniformResourceIdentifier))
        except (x509.ExtensionNotFound, ValueError):
            identity = None
        if identity is None:
            raise SdcpError(f"{self.cert} needs two URI SANs: {ROLE_URN}ROLE and an https base URI")
        server = self._context(ssl.PROTOCOL_TLS_SERVER)
        server.num_tickets = 0  # no resumption, so no early data and no outlived certificate
        return _Loaded(identity, server, self._context(ssl.PROTOCOL_TLS_CLIENT))

    def _context(self, side: int) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # the client checks the base URI, which includes the host
        context.verify_mode = ssl.CERT_REQUIRED
        context.set_alpn_protocols(["h2"])
        try:
            context.load_verify_locations(self.ca)
            context.load_cert_chain(self.cert, self.key)
        except OSError as error:
            raise SdcpError(f"cannot use {self.cert} for TLS: {error}") from None
        return context


def identify(uris: Iterable[str]) -> Identity | None:
    """The holder of a certificate with these URI SANs: exactly one role and one base URI."""
    names = set(uris)
    roles = [role for role in ROLES if ROLE_URN + role in names]
    try:
        bases = {normalise(name) for name in names if name.lower().startswith("https:")}
    except ValueError:
        return None
    return Identity(roles[0], bases.pop()) if len(roles) == len(bases) == 1 else None


def read_certificates(path: Path) -> list[x509.Certificate]:
    return _read(path, "a PEM certificate", x509.load_pem_x509_certificates)


def read_key(path: Path, certificate: x509.Certificate, certificate_path: Path) -> PrivateKeyTypes:
    key = _read(path, "an unencrypted PEM key", lambda pem: load_pem_private_key(pem, None))
    if key.public_key() != certificate.public_key():
        raise SdcpError(f"{path} is not the key of {certificate_path}")
    return key


def check_dates(certificate: x509.Certificate, path: Path) -> None:
    now = datetime.now(UTC)
    if now > (end := certificate.not_valid_after_utc):
        raise SdcpError(f"{path} expired on {end:%Y-%m-%d %H:%M} UTC")
    if now < (start := certificate.not_valid_before_utc):
        raise SdcpError(f"{path} is not valid until {start:%Y-%m-%d %H:%M} UTC")


def _read(path: Path, kind: str, parse: Callable[[bytes], _T]) -> _T:
    try:
        return parse(Path(path).read_bytes())
    except OSError as error:
        raise SdcpError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise SdcpError(f"{path} is not {kind}") from None


def _issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
