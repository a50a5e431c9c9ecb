"""Real etcd, Valkey, S3 and llama.cpp servers, on loopback. `.ci/servers` installs them."""

import json
import os
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, nullcontext
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

from tests.support.pki import Authority

HOST = "127.0.0.1"
TOOLS = Path(__file__).parents[2] / ".tools"


def installed(program):
    path = shutil.which(program, path=f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        raise FileNotFoundError(f"{program} is not installed: run .ci/servers")
    return path


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Process:
    """`host` is one from `namespaces`, or None for this machine."""

    def __init__(self, folder, program, *arguments, host=None, environ=()):
        path = installed(program)
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._program, self._child = folder, program, None
        self._command = host.command(path, *arguments) if host else [path, *map(str, arguments)]
        self._environ = {"PATH": os.environ["PATH"], **dict(environ)}

    @property
    def pid(self):
        return self._child.pid

    @property
    def status(self):
        """None unless it has exited since it was started."""
        return self._child and self._child.poll()

    def output(self):
        return (self._folder / "output").read_text(errors="replace")

    def start(self):
        if self._child is None:
            with open(self._folder / "output", "ab") as output:
                self._child = subprocess.Popen(
                    self._command, cwd=self._folder, stdout=output, stderr=output, env=self._environ
                )

    def kill(self):
        if self._child:
            self._child.kill()
            self._child.wait()
            self._child = None

    def terminate(self):
        """Returns its exit status."""
        self._child.terminate()
        status, self._child = self._child.wait(), None
        return status

    def freeze(self):
        self._child.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._child.send_signal(signal.SIGCONT)

    def wait_until(self, ready):
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and self._child.poll() is None:
            try:
                if ready():
                    return
            except Exception:  # Whatever a client raises before its server is up.
                pass
            time.sleep(0.05)
        raise RuntimeError(f"{self._program} did not start:\n{self.output()[-3000:]}")


class Server:
    """A context manager. `options` are the CacheOptions that reach it."""

    def start(self):
        """Starts whichever of its processes are not running, and waits until all serve."""
        for process in self.processes:
            process.start()
        for index, process in enumerate(self.processes):
            process.wait_until(lambda index=index: self.ready(index))

    def kill(self):
        for process in self.processes:
            process.kill()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()


class Valkey(Server):
    def __init__(self, folder):
        (self._port,), self._password = free_ports(1), secrets.token_hex(16)
        self.processes = [Process(folder, "valkey-server", "./valkey.conf")]
        (folder / "valkey.conf").write_text(
            f'bind {HOST}\nport {self._port}\nsave ""\nrequirepass {self._password}\n'
        )
        (folder / "password").write_text(f"{self._password}\n")
        self.options = {
            "redis_url": f"redis://{HOST}:{self._port}",
            "redis_password_file": folder / "password",
        }

    def client(self):
        import redis

        return redis.Redis(HOST, self._port, password=self._password, retry=None)

    def ready(self, _):
        with self.client() as client:
            return client.ping()


class S3(Server):
    """SeaweedFS. Every client is given its keys, region and endpoint, so none looks elsewhere."""

    def __init__(self, folder):
        parts = [
            p + kind
            for p in ("master", "volume", "filer", "s3")
            for kind in (".port", ".port.grpc")
        ]
        ports = dict(zip(parts, free_ports(len(parts)), strict=True))
        self._keys = {"accessKey": "tests", "secretKey": secrets.token_hex(16)}
        self._endpoint, self._filer_port = f"http://{HOST}:{ports['s3.port']}", ports["filer.port"]
        arguments = [
            *("server", "-s3", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", "-s3.config=s3.json"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *("-volume.max=32", *(f"-{name}={port}" for name, port in ports.items())),
        ]
        self.processes = [Process(folder, "weed", *arguments)]
        identity = {"name": "tests", "credentials": [self._keys], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (folder / "credentials").write_text(
            "[default]\naws_access_key_id = {accessKey}\n"
            "aws_secret_access_key = {secretKey}\n".format(**self._keys)
        )
        self.options = {
            "s3_url": "s3://cache/kv",
            "s3_endpoint": self._endpoint,
            "s3_region": "us-east-1",
            "s3_credentials_file": folder / "credentials",
        }

    def client(self):
        from obstore.store import S3Store

        return S3Store(
            "cache",
            endpoint=self._endpoint,
            region="us-east-1",
            access_key_id=self._keys["accessKey"],
            secret_access_key=self._keys["secretKey"],
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def ready(self, _):
        _fetch(HTTPConnection(HOST, self._filer_port, timeout=5), "POST", "/buckets/cache/")
        # A new server takes one write, and can then hold up the next for 15 s.
        client, data = self.client(), bytes(2 << 20)
        for name in ("ready-1", "ready-2", "ready-3"):
            client.put(name, data)
        return client.get("ready-3").bytes() == data


class Etcd(Server):
    """Three members, which take only clients with a certificate of their authority."""

    def __init__(self, folder, *flags, hosts=(None, None, None)):
        authority = self.authority = Authority(folder / "pki")
        user = authority.credentials("cache")
        ports, self._hosts = free_ports(6), hosts
        self._addresses, self._ports = [h.address if h else HOST for h in hosts], ports[:3]
        endpoints = tuple(map("https://{}:{}".format, self._addresses, ports[:3]))
        peers = tuple(map("http://{}:{}".format, self._addresses, ports[3:]))
        cluster = ",".join(f"m{index}={peer}" for index, peer in enumerate(peers))
        owns = [authority.credentials("cache", endpoint) for endpoint in endpoints]
        self.processes = [
            Process(
                folder / f"m{index}",
                *("etcd", f"--name=m{index}", "--data-dir=data", f"--initial-cluster={cluster}"),
                *(f"--listen-client-urls={endpoint}", f"--advertise-client-urls={endpoint}"),
                *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
                *(f"--cert-file={own.cert}", f"--key-file={own.key}", "--client-cert-auth"),
                *(f"--trusted-ca-file={own.ca}", "--pre-vote", *flags),
                host=hosts[index],
            )
            for index, (endpoint, peer, own) in enumerate(zip(endpoints, peers, owns, strict=True))
        ]
        self._tls = ssl.create_default_context(cafile=user.ca)
        self._tls.load_cert_chain(user.cert, user.key)
        self.options = {
            "etcd_endpoints": endpoints,
            "etcd_ca": user.ca,
            "etcd_cert": user.cert,
            "etcd_key": user.key,
        }

    def fresh_options(self):
        """For logs that no other test sees."""
        return {**self.options, "etcd_prefix": f"/{secrets.token_hex(4)}"}

    def request(self, index, method, path, body=None):
        host, address, port = self._hosts[index], self._addresses[index], self._ports[index]
        with host.entered() if host else nullcontext():
            connection = HTTPSConnection(address, port, timeout=5, context=self._tls)
            return _fetch(connection, method, path, body)

    def ready(self, index):
        return json.loads(self.request(index, "GET", "/health"))["health"] == "true"

    def leader(self):
        """The index of the leading member, while all three run."""
        mark = "\netcd_server_is_leader 1"
        return next(i for i in range(3) if mark in self.request(i, "GET", "/metrics"))


class Llama(Server):
    def __init__(self, folder, model):
        (self._port,), self.key = free_ports(1), secrets.token_hex(16)
        self.url = f"http://{HOST}:{self._port}"
        arguments = [
            *("--model", model, "--host", HOST, "--port", self._port, "--api-key", self.key),
            *("--threads", 1, "--ctx-size", 512, "--no-warmup", "--offline"),
        ]
        self.processes = [Process(folder, "llama-server", *arguments)]

    def ready(self, _):
        return '"ok"' in _fetch(HTTPConnection(HOST, self._port, timeout=5), "GET", "/health")


def _fetch(connection, method, path, body=None):
    try:
        connection.request(method, path, body)
        return connection.getresponse().read().decode()
    finally:
        connection.close()
