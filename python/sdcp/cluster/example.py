"""The command that a server suggests, for a first request from its own machine."""

import json
import shlex
from urllib.parse import urlsplit
from urllib.request import getproxies

from cryptography import x509

from sdcp.config.settings import ApiSettings
from sdcp.transport.tls.credentials import read_certificates

# The shell reads the first key from the variable, so that no log holds one.
_AUTHORIZATION = '-H "Authorization: Bearer ${SDCP_API_KEYS%%,*}"'


def suggestion(settings: ApiSettings, host: str, port: int, model: str, chats: bool) -> str:
    """One line that ends with a curl command, for an API that is bound to that address."""
    url, words = settings.url(host, port), ["curl"]
    if getproxies().keys() & {"http", "https", "all"}:
        words += ["--noproxy", "*"]
    if settings.tls_cert is not None:
        own = urlsplit(url)
        names = _names(read_certificates(settings.tls_cert)[0])
        words += ["--cacert", str(settings.tls_cert.absolute())] if names else ["--insecure"]
        if names and own.hostname not in names:
            words += ["--connect-to", f"::{own.netloc}"]
            url = settings.url(names[0].replace("*", "any"), port)
    if chats:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
    else:
        route, body = "completions", {"prompt": "Once upon a time"}  # type: ignore[dict-item]
    words += [f"{url}/v1/{route}", "-H", "Content-Type: application/json"]
    words += ["-d", json.dumps({"model": model, **body, "max_tokens": 32})]
    if settings.api_keys or settings.keys_file:
        return f"with a key in SDCP_API_KEYS, try: {shlex.join(words)} {_AUTHORIZATION}"
    return f"try: {shlex.join(words)}"


def _names(certificate: x509.Certificate) -> list[str]:
    """The hosts that a certificate is for."""
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    addresses = map(str, names.get_values_for_type(x509.IPAddress))
    return [*names.get_values_for_type(x509.DNSName), *addresses]
