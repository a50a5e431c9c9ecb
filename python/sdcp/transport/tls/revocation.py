"""Certificate revocation lists (RFC 5280), in PEM."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from cryptography import x509

from sdcp.errors import SdcpError

MAX_BYTES = 16 << 20
_PEM = re.compile(rb"-----BEGIN X509 CRL-----.*?-----END X509 CRL-----", re.DOTALL)


class Revoked:
    """The certificates that some lists name. `der in revoked` asks after one."""

    def __init__(self, lists: Sequence[x509.CertificateRevocationList] = ()) -> None:
        self._names = {(each.issuer, entry.serial_number) for each in lists for entry in each}

    def __contains__(self, der: bytes) -> bool:
        return bool(self._names and der) and _name_of(der) in self._names


@lru_cache(maxsize=4096)
def _name_of(der: bytes) -> tuple[x509.Name, int]:
    certificate = x509.load_der_x509_certificate(der)
    return certificate.issuer, certificate.serial_number


def read_lists(
    path: Path, authorities: Sequence[x509.Certificate]
) -> list[x509.CertificateRevocationList]:
    """The lists in a file, each signed by one of the authorities. Their dates are not checked."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SdcpError(f"{path} is over {MAX_BYTES} bytes")
        lists = [x509.load_pem_x509_crl(pem) for pem in _PEM.findall(data)]
    except OSError as error:
        raise SdcpError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        lists = []
    if not lists:
        raise SdcpError(f"{path} is not a PEM revocation list; `sdcp pki revoke` makes one")
    for each in lists:
        keys: list[Any] = [ca.public_key() for ca in authorities if ca.subject == each.issuer]
        if not any(map(each.is_signature_valid, keys)):
            raise SdcpError(f"{path} holds a list that no trusted authority has signed")
    return lists
