"""Certificates with bad dates are made by an authority whose clock is set elsewhere."""

import asyncio
from contextlib import contextmanager
from datetime import datetime, timedelta

import pytest

from sdcp.cluster import certificates
from sdcp.cluster.certificates import Expiry, keep_renewed
from sdcp.transport.tls import credentials, pki
from sdcp.transport.tls.credentials import Credentials
from tests.support.cache import until


@contextmanager
def clock(shift):
    class Shifted(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + shift

    with pytest.MonkeyPatch.context() as patch:
        for module in (pki, credentials):
            patch.setattr(module, "datetime", Shifted)
        yield


@pytest.mark.parametrize("then", [timedelta(days=-366), timedelta(days=-300), timedelta(hours=2)])
async def test_what_was_issued_a_year_ago_or_in_the_future_is_renewed(tmp_path, then, monkeypatch):
    monkeypatch.setattr(certificates, "_RENEW_S", 0.01)
    with clock(then):
        pki.init_ca(tmp_path)
        files = pki.issue(tmp_path, "router", "https://a", tmp_path / "a")
        old = files.validity()
    renewing = asyncio.create_task(keep_renewed(tmp_path, [(files.identity, files.cert)]))
    await until(lambda: files.validity() != old and not files.validity().trouble())
    stamp = files.cert.stat().st_mtime_ns
    await asyncio.sleep(0.05)
    renewing.cancel()
    assert files.cert.stat().st_mtime_ns == stamp
    assert Credentials(files.ca, files.cert, files.key).validity().left > timedelta(days=364)


async def test_anothers_certificate_warns_once_before_it_expires_and_then_is_a_trouble(
    tmp_path, caplog
):
    pki.init_ca(tmp_path)
    expiry = Expiry(pki.issue(tmp_path, "router", "https://a", tmp_path / "a").validity)
    for days, warnings in ((0, 0), (340, 1), (340, 1)):
        with clock(timedelta(days=days)):
            assert await expiry.trouble() is None
        assert caplog.text.count("a.crt expires on") == warnings
    with clock(timedelta(days=366)):
        assert "a.crt expired on" in await expiry.trouble()
    assert await expiry.trouble() is None
