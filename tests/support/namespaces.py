"""Hosts on one machine: network namespaces on a bridge, with partitions and delay between them.

    with Network("front", "big") as network:
        network["big"].popen(["some-server", network["big"].address])
        with network["front"].entered():
            ...  # sockets and threads made here belong to "front"

The bridge has a namespace of its own and no host has a default route, so nothing leaves, and the
machine's own network is untouched. A host is reachable only from another host. This needs root and
iproute2, which `.ci/namespaces` installs.

A link's state is the MAC address that the sender has for the receiver: its own, one that nobody
has (a partition), or one that holds a delay. The bridge gives frames for unknown addresses to a
relay, which needs no netem in the kernel.
"""

import ctypes
import fcntl
import heapq
import itertools
import os
import secrets
import select
import shutil
import struct
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager

_PLAIN, _DELAYED, _LOST = 0x02, 0x06, 0x0A
_MTU = 9000
_CLONE_NEWNET, _TUNSETIFF, _IFF_TAP_NO_PI = 0x40000000, 0x400454CA, 0x1002
# It wakes when its input closes, so it also cleans up after a test that was killed.
_JANITOR = """
read -r _
for name; do
    ip netns pids "$name" | grep -vx "$OWNER" | xargs -r kill -KILL
    ip netns delete "$name"
done
"""


class Host:
    def __init__(self, name, namespace, number):
        self.name, self.namespace, self.number = name, namespace, number
        self.address = f"10.213.0.{number}"

    def command(self, *words):
        """The command line that runs `words` here. The program keeps the pid."""
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def popen(self, words, **options):
        return subprocess.Popen(self.command(*words), **options)

    @contextmanager
    def entered(self):
        """Moves the calling thread here. What it opens or starts meanwhile stays here."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as here:
            _enter(here)
            try:
                yield self
            finally:
                _enter(home)

    def configure(self, lines, program="ip"):
        _run(program, "-netns", self.namespace, "-batch", "-", input="\n".join(lines) + "\n")


class Network:
    """A context manager. On exit, every process on its hosts is killed."""

    def __init__(self, *names):
        prefix = f"sdcp-{os.getpid()}-{secrets.token_hex(3)}"
        self._switch = Host("switch", prefix, 0)
        self.hosts = {
            name: Host(name, f"{prefix}-{name}", number) for number, name in enumerate(names, 1)
        }

    def __getitem__(self, name):
        return self.hosts[name]

    def __enter__(self):
        if shutil.which("ip") is None:
            raise FileNotFoundError("iproute2 is not installed: run .ci/namespaces")
        if os.geteuid() != 0:
            raise PermissionError("network namespaces need root")
        namespaces = [host.namespace for host in (*self.hosts.values(), self._switch)]
        with ExitStack() as stack:
            janitor = subprocess.Popen(
                ["sh", "-c", _JANITOR, "janitor", *namespaces],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.environ["PATH"], "OWNER": str(os.getpid())},
                start_new_session=True,
            )
            stack.enter_context(janitor)
            for namespace in namespaces:
                _run("ip", "netns", "add", namespace)
            stack.enter_context(_relay(self._switch))
            self._wire()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def partition(self, side, others=None, *, one_way=False):
        """Silently drops what the hosts named in `side` send to `others` (by default the rest)."""
        self._set(side, others, one_way, _LOST)

    def delay(self, side, others=None, *, ms, one_way=False):
        """Holds each frame for `ms` in each direction, so a round trip takes twice that."""
        self._set(side, others, one_way, _DELAYED, round(ms * 1000))

    def heal(self, side=None, others=None):
        """Ends partitions and delay: by default, all of them."""
        if side is None:
            side = others = list(self.hosts)
        self._set(side, others, False, _PLAIN)

    def _set(self, side, others, one_way, state, delay_us=0):
        if others is None:
            others = [name for name in self.hosts if name not in side]
        pairs = {(self[a], self[b]) for a in side for b in others if a != b}
        if not one_way:
            pairs |= {(b, a) for a, b in pairs}
        for sender in {a for a, _ in pairs}:
            sender.configure(
                f"neighbour replace {b.address} dev eth0 nud permanent "
                f"lladdr {_mac(state, delay_us, b.number).hex(':')}"
                for a, b in pairs
                if a is sender
            )

    def _wire(self):
        links = [
            "link add bridge0 up type bridge",
            f"link set relay mtu {_MTU} txqueuelen 20000 master bridge0 up",
        ]
        ports = ["link set dev relay learning off"]
        for host in self.hosts.values():
            port, mac = f"port{host.number}", _mac(_PLAIN, 0, host.number).hex(":")
            links += [
                f"link add {port} mtu {_MTU} master bridge0 up type veth "
                f"peer name eth0 mtu {_MTU} address {mac} netns {host.namespace}"
            ]
            ports += [f"link set dev {port} flood off", f"fdb add {mac} dev {port} master static"]
        self._switch.configure(links)
        self._switch.configure(ports, "bridge")
        for host in self.hosts.values():
            host.configure(
                ["link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up"]
            )
        self.heal()


def _mac(state, delay_us, number):
    return struct.pack(">BIB", state, delay_us, number)


@contextmanager
def _relay(switch):
    with ExitStack() as stack:
        with switch.entered():
            tap = os.open("/dev/net/tun", os.O_RDWR)
            stack.callback(os.close, tap)
            fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", b"relay", _IFF_TAP_NO_PI))
        stop = os.eventfd(0)
        stack.callback(os.close, stop)
        thread = threading.Thread(target=_hold_frames, args=(tap, stop), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(os.eventfd_write, stop, 1)
        yield


def _hold_frames(tap, stop):
    held, order = [], itertools.count()
    while True:
        wait_s = max(0, held[0][0] - time.monotonic()) if held else None
        ready, _, _ = select.select([tap, stop], [], [], wait_s)
        if stop in ready:
            return
        if ready:
            frame = os.read(tap, 2 * _MTU)
            state, delay_us, number = struct.unpack_from(">BIB", frame)
            if state == _DELAYED:
                due = time.monotonic() + delay_us / 1e6
                heapq.heappush(held, (due, next(order), _mac(_PLAIN, 0, number) + frame[6:]))
        while held and held[0][0] <= time.monotonic():
            os.write(tap, heapq.heappop(held)[2])


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")


def _run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed: {done.stderr.strip()}")
