import ssl

from sdcp.api.options import ApiOptions
from sdcp.cluster import plain
from sdcp.transport.h2.server import listen
from tests.support.pki import Authority
from tests.support.volumes import SecretVolume, der, shown


async def test_the_port_follows_its_certificate_while_the_models_load(tmp_path):
    authority = Authority(tmp_path)
    first, second = (authority.credentials("router", "https://127.0.0.1") for _ in range(2))
    volume, trust = (
        SecretVolume(tmp_path / "tls", first),
        ssl.create_default_context(cafile=first.ca),
    )
    options = ApiOptions(tls_cert=volume.credentials.cert, tls_key=volume.credentials.key)
    with listen("127.0.0.1", 0) as listener:
        async with plain.loading(options, listener):
            assert await shown(*listener.getsockname(), trust) == der(first.cert)
            volume.update(second)
            assert await shown(*listener.getsockname(), trust) == der(second.cert)
