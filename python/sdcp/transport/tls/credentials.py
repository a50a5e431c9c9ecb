"""A role's certificate files, the TLS contexts made of them, and who a certificate names."""

import ssl
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, get_args

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from sdcp.errors import SdcpError
from sdcp.transport.base import Identity, Role
from sdcp.transport.tls.renewal import Renewed
from sdcp.transport.tls.revocation import Revoked, read_lists
from sdcp.transport.uris import normalise

ROLES: tuple[Role, ...] = get_args(Role)
ROLE_URN = "urn:sdcp:role:"
BULK_ALPN = "x-sdcp-bulk-1"

_NO_PASSWORD = "-"  # so that OpenSSL never prompts for one
_T = TypeVar("_T")


class Validity(NamedTuple):
    """When a certificate may be used."""

    path: Path
    start: datetime
    end: datetime
    revoked: bool = False

    @classmethod
    def of(cls, certificate: x509.Certificate, path: Path) -> Self:
        return cls(path, certificate.not_valid_before_utc, certificate.not_valid_after_utc)

    @property
    def life(self) -> timedelta:
        return self.end - self.start

    @property
    def left(self) -> timedelta:
        return self.end - datetime.now(UTC)

    @property
    def end_text(self) -> str:
        return f"{self.end:%Y-%m-%d %H:%M} UTC"

    def trouble(self) -> str | None:
        """Why it may not be used now."""
        now = datetime.now(UTC)
        if now > self.end:
            return f"{self.path} expired on {self.end_text}"
        if now < self.start:
            return f"{self.path} is not valid until {self.start:%Y-%m-%d %H:%M} UTC"
        return f"{self.path} has been revoked" if self.revoked else None


class _Loaded(NamedTuple):
    identity: Identity
    certificate: bytes  # in DER
    validities: list[Validity]  # of the chain and its authority
    server: ssl.SSLContext
    client: ssl.SSLContext
    bulk: ssl.SSLContext | None  # only for a cache


@dataclass(frozen=True)
class Credentials:
    """A role's PEM files, read on first use and when they change. Only the first use can fail."""

    ca: Path
    cert: Path
    key: Path
    crl: Path | None = None
    _loaded: Renewed[_Loaded] = field(init=False, repr=False, compare=False)
    _revoked: Renewed[Revoked] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_loaded", Renewed((self.ca, self.cert, self.key), self._load))
        object.__setattr__(self, "_revoked", Renewed((self.crl,), self._load_revoked))

    def __reduce__(self) -> tuple[type["Credentials"], tuple[Path | None, ...]]:
        return Credentials, (self.ca, self.cert, self.key, self.crl)  # contexts cannot be pickled

    def revoked(self) -> Revoked:
        return self._revoked.current()

    def _load_revoked(self, _previous: Revoked | None) -> Revoked:
        if self.crl is None:
            return Revoked()
        intermediates = read_certificates(self.cert)[1:]
        return Revoked(read_lists(self.crl, [*read_certificates(self.ca), *intermediates]))

    def validity(self) -> Validity:
        """That of the certificate in use, or of the link in its chain that is worst off."""
        loaded = self._loaded.current()
        if loaded.certificate in self.revoked():
            return loaded.validities[0]._replace(revoked=True)
        return min(loaded.validities, key=lambda each: (each.trouble() is None, each.end))

    @property
    def identity(self) -> Identity:
        return (self._loaded.last or self._loaded.current()).identity

    def server_context(self) -> ssl.SSLContext:
        return self._loaded.current().server

    def client_context(self) -> ssl.SSLContext:
        return self._loaded.current().client

    def bulk_context(self) -> ssl.SSLContext:
        if (context := self._loaded.current().bulk) is None:
            raise SdcpError(f"{self.cert} is not a cache daemon's")
        return context

    def _load(self, previous: _Loaded | None) -> _Loaded:
        roots, chain = read_certificates(self.ca), read_certificates(self.cert)
        read_key(self.key, chain[0], self.cert)
        for certificate in chain:
            check_dates(certificate, self.cert)
        issuers = [root for root in roots if any(_issued_by(link, root) for link in chain)]
        if not issuers:
            raise SdcpError(f"{self.cert} was not issued by the authority in {self.ca}")
        authority = max(issuers, key=lambda root: root.not_valid_after_utc)
        check_dates(authority, self.ca)
        try:
            names = chain[0].extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            identity = identify(names.get_values_for_type(x509.UniformResourceIdentifier))
        except (x509.ExtensionNotFound, ValueError):
            identity = None
        if identity is None:
            raise SdcpError(f"{self.cert} needs two URI SANs: {ROLE_URN}ROLE and an https base URI")
        if previous is not None and identity != previous.identity:
            raise SdcpError(f"{self.cert} now names another role or URI")
        server = self._context(ssl.PROTOCOL_TLS_SERVER)
        server.num_tickets = 0  # no resumption, so no early data and no outlived certificate
        validities = [*(Validity.of(c, self.cert) for c in chain), Validity.of(authority, self.ca)]
        der, client = chain[0].public_bytes(Encoding.DER), self._context(ssl.PROTOCOL_TLS_CLIENT)
        bulk = None
        if identity.role == "cache":
            bulk = self._context(ssl.PROTOCOL_TLS_CLIENT)
            bulk.set_alpn_protocols([BULK_ALPN])
            server.set_alpn_protocols(["h2", BULK_ALPN])
        return _Loaded(identity, der, validities, server, client, bulk)

    def _context(self, side: int) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # the client checks the base URI, which includes the host
        context.verify_mode = ssl.CERT_REQUIRED
        context.set_alpn_protocols(["h2"])
        try:
            context.load_verify_locations(self.ca)
            context.load_cert_chain(self.cert, self.key, _NO_PASSWORD)
        except OSError as error:
            raise SdcpError(f"cannot use {self.cert} for TLS: {error}") from None
        return context


class RenewingContext(ssl.SSLContext):
    """A listening server is given one context for life, and wraps each connection through it."""

    renewed: Renewed[tuple[ssl.SSLContext, Validity]]

    def validity(self) -> Validity:
        return self.renewed.current()[1]

    def wrap_bio(self, *arguments: Any, **keywords: Any) -> ssl.SSLObject:
        return self.renewed.current()[0].wrap_bio(*arguments, **keywords)


def public_context(cert: Path, key: Path | None) -> RenewingContext:
    """A TLS context for a server that asks for no client certificate. It reloads its files."""

    def load(previous: object) -> tuple[ssl.SSLContext, Validity]:
        check_pair(cert, key or cert, dates=previous is not None)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, _NO_PASSWORD)
        except OSError as error:
            raise SdcpError(f"cannot use {cert} for TLS: {error}") from None
        return context, Validity.of(read_certificates(cert)[0], cert)

    context = RenewingContext(ssl.PROTOCOL_TLS_SERVER)
    context.renewed = Renewed((cert, key), load)
    context.renewed.current()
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


def identify_peer(tls: ssl.SSLObject | ssl.SSLSocket) -> Identity | None:
    """Who is at the other end of a connection."""
    names: Any = (tls.getpeercert() or {}).get("subjectAltName", ())
    return identify(value for kind, value in names if kind == "URI")


def read_certificates(path: Path) -> list[x509.Certificate]:
    return _read(path, "a PEM certificate", x509.load_pem_x509_certificates)


def read_key(path: Path, certificate: x509.Certificate, certificate_path: Path) -> PrivateKeyTypes:
    key = _read(path, "an unencrypted PEM key", lambda pem: load_pem_private_key(pem, None))
    if key.public_key() != certificate.public_key():
        raise SdcpError(f"{path} is not the key of {certificate_path}")
    return key


def check_pair(cert: Path, key: Path, *, dates: bool) -> None:
    certificate = read_certificates(cert)[0]
    read_key(key, certificate, cert)
    if dates:
        check_dates(certificate, cert)


def check_dates(certificate: x509.Certificate, path: Path) -> None:
    if (trouble := Validity.of(certificate, path).trouble()) is not None:
        raise SdcpError(trouble)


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
