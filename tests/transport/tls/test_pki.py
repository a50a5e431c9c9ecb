import pickle
from dataclasses import replace

import pytest

from sdcp.errors import SdcpError
from sdcp.transport.base import Identity
from sdcp.transport.tls.pki import init_ca, issue
from tests.support.pki import Authority


def test_a_certificate_names_its_role_and_normalised_uri(authority, tmp_path):
    credentials = issue(authority.folder, "cache", "https://Host:443/a/", tmp_path / "new/node.1")
    assert credentials.identity == Identity("cache", "https://host/a")
    assert credentials.cert == tmp_path / "new/node.1.crt"
    assert pickle.loads(pickle.dumps(credentials)).identity == credentials.identity
    for key in (credentials.key, authority.folder / "ca.key"):
        assert key.stat().st_mode & 0o777 == 0o600


def test_an_authority_is_never_overwritten(authority):
    before = (authority.folder / "ca.key").read_bytes()
    with pytest.raises(SdcpError, match="already exists"):
        init_ca(authority.folder)
    with pytest.raises(SdcpError, match="overwrite"):
        issue(authority.folder, "cache", "https://host", authority.folder / "ca")
    assert (authority.folder / "ca.key").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"role": "admin"}, "unknown role"),
        ({"uri": "http://host"}, "https://"),
        ({"days": 0}, "days"),
        ({"dir": "absent"}, "cannot read absent/ca.crt"),
    ],
)
def test_a_bad_order_for_a_certificate_is_refused(authority, tmp_path, change, cause):
    order = {"dir": authority.folder, "role": "cache", "uri": "https://host"} | change
    with pytest.raises(SdcpError, match=cause):
        issue(out_prefix=tmp_path / "node", **order)


def test_unusable_files_are_named_with_their_fault(authority, reissue, tmp_path):
    good, *others = (authority.credentials("drafter") for _ in range(4))
    for cause, credentials in {
        "cannot read .*absent": replace(good, key=tmp_path / "absent"),
        "not a PEM certificate": replace(good, cert=good.key),
        "not an unencrypted PEM key": replace(good, key=good.cert),
        "is not the key of": replace(good, key=others[0].key),
        "not issued by": replace(good, ca=Authority(tmp_path / "foreign").ca),
        "expired on": reissue(others[1], expired=True),
        "two URI SANs": reissue(others[2], uris=["https://host"]),
    }.items():
        with pytest.raises(SdcpError, match=cause):
            credentials.server_context()


def test_a_half_renewed_pair_leaves_the_old_one_in_use(authority, caplog):
    live, renewed = (authority.credentials("cache", "https://host") for _ in range(2))
    old = live.server_context()
    renewed.key.replace(live.key)
    assert live.server_context() is old
    assert "is not the key of" in caplog.text
    renewed.cert.replace(live.cert)
    assert live.server_context() is not old
