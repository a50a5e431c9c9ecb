import pytest

from tests.faults.campaign import campaign
from tests.faults.plan import HOSTS_OF, KINDS
from tests.faults.rolling import rolling_restart

pytestmark = [
    pytest.mark.full,
    pytest.mark.models,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]


def test_no_token_is_lost_to_real_faults(tmp_path):
    hits = campaign(tmp_path, 20, seed=1, longest_s=5, requests=4)
    assert {fault.kind for fault in hits} == set(KINDS)
    assert {fault.role for fault in hits} == set(HOSTS_OF)


def test_a_rolling_restart_fails_no_request(tmp_path):
    rolling_restart(tmp_path, seed=1, requests=4)
