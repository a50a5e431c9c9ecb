import pytest

from sdcp.transport.uris import address, below, normalise


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        ("HTTPS://Host.Example:443/", "https://host.example"),
        ("https://host:8443/Pool/a/", "https://host:8443/Pool/a"),
        ("https://[0:0::1]:0444", "https://[::1]:444"),
    ],
)
def test_a_base_uri_has_one_spelling(given, normal):
    assert normalise(given) == normalise(normal) == normal


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("http://host", "https://"),
        ("host:443", "https://"),
        ("https://", "host"),
        ("https://hôte", "host"),
        ("https://[:::]", "IPv6"),
        ("https://host:70000", "port"),
        ("https://me@host", "user name"),
        ("https://host/?", "query"),
        ("https://host/#", "fragment"),
        ("https://host/a/../b", "dot segment"),
        ("https://host//a", "empty"),
        ("https://host/a\n", "percent-encoded"),
        ("https://host/%zz", "percent-encoded"),
        ("https://host/" + "a" * 5000, "longer"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_base_uri_is_refused_with_the_cause(uri, cause):
    with pytest.raises(ValueError, match=cause):
        normalise(uri)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("https://HOST:443/pool/a/b?from=1", "a/b"),
        ("https://host/pool", ""),
        ("https://host/pool/https%3A%2F%2Fother", "https%3A%2F%2Fother"),
        ("https://host/pools/a", None),
        ("https://host:444/pool/a", None),
        ("https://host.other/pool/a", None),
        ("https://host@other/pool/a", None),
        ("https://host/pool/..", None),
        ("https://host/pool/%2e%2E/a", None),
        ("https://host/pool/a%2F..%2F..%2Fb", None),
        ("https://host/pool/..;/a", None),
        ("https://host/pool/..\\a", None),
    ],
)
def test_below_gives_only_paths_that_stay_under_the_base(url, path):
    assert below("https://host/pool/", url) == path


def test_an_address_has_a_default_port_and_no_brackets():
    assert address("https://[::1]/a") == ("::1", 443)
    assert address("https://[::1]:5") == ("::1", 5)
    assert address("https://host") == ("host", 443)
