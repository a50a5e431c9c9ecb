"""A pod's volumes as folders, with the owners and modes that a node would give them."""

import base64
import os
import string
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sdcp.transport.tls.credentials import read_certificates, read_key

_PURPOSES = {
    "server auth": ExtendedKeyUsageOID.SERVER_AUTH,
    "client auth": ExtendedKeyUsageOID.CLIENT_AUTH,
}


class Volumes:
    """`claims` gives the folder of each claim's name. No size limit is enforced."""

    def __init__(self, control, authority, disk, memory, claims):
        self._control, self._authority, self._claims = control, authority, claims
        self._media = {None: disk, "Memory": memory}

    def make(self, pod, volume):
        group = pod["spec"]["securityContext"]["fsGroup"]
        match volume:
            case {"persistentVolumeClaim": {"claimName": name}}:
                return self._claims[name]
            case {"emptyDir": source}:
                return self._folder({}, 0, group, source.get("medium"))
            case {"configMap": {"name": name, "defaultMode": mode}}:
                data = self._control.call("GET", f"configmaps/{name}")["data"]
                return self._folder({key: text.encode() for key, text in data.items()}, mode, group)
            case {"secret": {"secretName": name, "defaultMode": mode}}:
                return self._folder(self.secret(name), mode, group)
            case {"csi": {"driver": "csi.cert-manager.io", "readOnly": True} as source}:
                asked = {
                    key.removeprefix("csi.cert-manager.io/"): _expand(text, pod)
                    for key, text in source["volumeAttributes"].items()
                }
                return self._folder(self._issue(asked), 0o440, int(asked["fs-group"]))
        raise NotImplementedError(volume)

    def secret(self, name):
        data = self._control.call("GET", f"secrets/{name}")["data"]
        return {key: base64.b64decode(text) for key, text in data.items()}

    def _folder(self, files, mode, group, medium=None):
        folder = Path(tempfile.mkdtemp(dir=self._media[medium]))
        os.chown(folder, 0, group)
        folder.chmod(0o2777)
        for name, content in files.items():
            (folder / name).write_bytes(content)
            (folder / name).chmod(mode)
        return folder

    def _issue(self, asked):
        """What cert-manager's CSI driver writes by default: an RSA key, in PKCS #1."""
        ca_path = self._authority.ca
        [ca] = read_certificates(ca_path)
        key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
        names = [
            *map(x509.UniformResourceIdentifier, asked["uri-sans"].split(",")),
            *map(x509.DNSName, asked["dns-names"].split(",")),
        ]
        usages = asked["key-usages"].split(",")
        purposes = [oid for usage, oid in _PURPOSES.items() if usage in usages]
        usage = x509.KeyUsage("digital signature" in usages, *[False] * 8)
        certificate = (
            x509.CertificateBuilder()
            .subject_name(
                x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, asked["common-name"])])
            )
            .issuer_name(ca.subject)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now)
            .not_valid_after(now + timedelta(hours=int(asked["duration"].removesuffix("h"))))
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .add_extension(usage, critical=True)
            .sign(read_key(ca_path.with_suffix(".key"), ca, ca_path), hashes.SHA256())
        )
        pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
        return {
            "ca.crt": ca_path.read_bytes(),
            "tls.crt": certificate.public_bytes(pem),
            "tls.key": key.private_bytes(pem, form, serialization.NoEncryption()),
        }


def _expand(text, pod):
    return string.Template(text).substitute(POD_NAME=pod["metadata"]["name"])
