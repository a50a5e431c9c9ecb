"""What `helm upgrade` does to the size of a pool, on a real API server. No pod runs.

Helm 4 applies on the server by default. `--server-side=false` patches as Helm 3 does.
"""

import subprocess

import pytest

from tests.deploy.chart import ROOT, Refused, helm
from tests.deploy.control import NAMESPACE, ControlPlane
from tests.release.previous import RELEASES
from tests.support.namespaces import Network

pytestmark = pytest.mark.full

SCALED = {"autoscaling": {"enabled": True}}


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    with (
        Network("control") as network,
        network["control"].entered() as host,
        ControlPlane(tmp_path_factory.mktemp("control"), host) as control,
    ):
        yield control


class Pool:
    """The main verifiers of a release."""

    def __init__(self, control, flags):
        self._control, self._flags = control, flags
        self._path = "statefulsets/sdcp-verifier-main"

    def install(self, pool, *flags, **options):
        """Returns the pool's size afterwards."""
        self._control.install({"verifiers": {"main": pool}}, *self._flags, *flags, **options)
        return self.size()

    def size(self):
        return self._control.call("GET", self._path)["spec"]["replicas"]

    def scale(self, size):
        """As an autoscaler does."""
        self._control.call("PATCH", f"{self._path}/scale", {"spec": {"replicas": size}})

    def helm(self, *arguments):
        flags = ("--namespace", NAMESPACE)
        helm(*arguments, *flags, kubeconfig=self._control.kubeconfig, chart=None)


@pytest.fixture(params=["server", "client"])
def side(request):
    if request.param == "server" and is_helm_3():
        pytest.skip("Helm 3 has no server-side apply")
    return request.param


def is_helm_3():
    return helm("version", "--short", chart=None).startswith("v3.")


@pytest.fixture
def pool(control, side):
    pool = Pool(control, [] if side == "server" or is_helm_3() else ["--server-side=false"])
    yield pool
    pool.helm("uninstall", "sdcp")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASES[0], "deploy"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder / "deploy/helm/sdcp"


def test_a_pool_keeps_its_size_when_it_gets_an_autoscaler(pool, side):
    assert pool.install({"replicas": 5}) == 5
    assert pool.install(SCALED) == 5
    assert pool.install(SCALED) == 5  # before the autoscaler has ever acted
    pool.scale(7)
    assert pool.install(SCALED) == 7
    assert pool.install(SCALED) == 7

    pool.scale(6)
    if side == "server":
        pool.helm("rollback", "sdcp")
        assert pool.size() == 6
        with pytest.raises(Refused, match="conflict"):
            pool.install({"replicas": 3})
    assert pool.install({"replicas": 3}, *["--force-conflicts"] * (side == "server")) == 3


def test_so_does_a_pool_of_the_released_chart(pool, released):
    assert pool.install({"replicas": 5}, chart=released) == 5
    assert pool.install(SCALED) == 5


def test_a_pool_that_always_had_an_autoscaler_is_left_to_it(pool, released):
    pool.install(SCALED, chart=released)
    pool.scale(4)
    assert pool.install(SCALED) == pool.install(SCALED) == 4
    pool.scale(6)
    pool.helm("rollback", "sdcp")
    assert pool.size() == 6


def test_an_empty_pool_gets_the_pod_that_an_autoscaler_needs(pool):
    assert pool.install({"replicas": 0}) == 0
    assert pool.install(SCALED) == 1
