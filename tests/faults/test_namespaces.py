import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import ROOT, is_running, until
from tests.support.namespaces import Network

pytestmark = pytest.mark.full


def datagrams(host):
    with host.entered():
        end = socket.socket(type=socket.SOCK_DGRAM)
    end.bind((host.address, 7000))
    return end


def transit_s(sender, receiver, patience_s):
    """None if it is lost."""
    start = time.monotonic()
    sender.sendto(b"x", receiver.getsockname())
    receiver.settimeout(patience_s)
    try:
        receiver.recv(1)
    except TimeoutError:
        return None
    return time.monotonic() - start


def test_partitions_and_delay_touch_only_their_links():
    with (
        Network("a", "b", "c") as network,
        datagrams(network["a"]) as a,
        datagrams(network["b"]) as b,
        datagrams(network["c"]) as c,
    ):
        network.partition(["a"], ["b"], one_way=True)
        assert transit_s(a, b, 0.3) is None
        assert transit_s(b, a, 10) and transit_s(a, c, 10)
        network.partition(["a"])
        assert transit_s(b, a, 0.3) is None and transit_s(a, c, 0.3) is None
        assert transit_s(b, c, 10)
        network.delay(["a"], ["b"], ms=200)
        assert transit_s(a, b, 10) >= 0.2 and transit_s(b, a, 10) >= 0.2
        network.heal()
        assert transit_s(a, c, 10) and min(transit_s(a, b, 10) for _ in range(5)) < 0.2


def test_a_delayed_link_carries_tcp():
    with Network("a", "b") as network:
        network.delay(["a"], ms=5)
        with network["b"].entered():
            listener = socket.create_server((network["b"].address, 7000))
        listener.settimeout(30)
        send = f"import socket; socket.create_connection({listener.getsockname()}).sendall"
        sender = network["a"].popen([sys.executable, "-c", f"{send}(bytes(range(256)) * 8000)"])
        with sender, listener, listener.accept()[0] as end, end.makefile("rb") as file:
            assert file.read() == bytes(range(256)) * 8000


def test_a_host_has_no_route_out():
    with Network("a") as network:
        routes = subprocess.check_output(network["a"].command("ip", "route"), text=True)
        assert [line.split()[0] for line in routes.splitlines()] == ["10.213.0.0/24"]


def test_nothing_outlives_a_killed_test():
    program = (
        "from tests.support.namespaces import Network\n"
        "with Network('a') as network:\n"
        "    child = network['a'].popen(['sh', '-c', 'echo $$; exec sleep 600'], stdout=-1)\n"
        "    print(network['a'].namespace, int(child.stdout.readline()), flush=True)\n"
        "    child.wait()\n"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=-1, text=True) as test:
        namespace, pid = test.stdout.readline().split()
        assert Path("/run/netns", namespace).exists()
        test.kill()
    until(lambda: not is_running(int(pid)), "the host's process to end")
    until(lambda: not list(Path("/run/netns").glob(f"sdcp-{test.pid}-*")), "the namespaces to go")
