"""Runs `sdcp` as a user does: in processes of its own, with private folders."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

import sdcp
from tests.support.slow_engine import BRAKES

ROOT = Path(__file__).parents[2]
PATIENCE_S = 90
_PORTS = itertools.count(10_000 + os.getpid() % 200 * 100)


def until(condition, what, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def free_ports(count):
    """Consecutive, and below those that the kernel gives to outgoing connections."""

    def attempt():
        ports = [next(_PORTS) for _ in range(count)]
        try:
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            return None
        return ports

    return until(attempt, "free ports")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Shell:
    """A context manager, which ends whatever it started."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.temp, self.shm, self.brakes = (self.folder / n for n in ("temp", "shm", "brakes"))
        for each in (self.temp, self.shm, self.brakes):
            each.mkdir()
        self.environ = {n: v for n, v in os.environ.items() if not n.startswith("SDCP_")} | {
            "PYTHONPATH": os.pathsep.join([str(Path(sdcp.__file__).parents[1]), str(ROOT)]),
            "TMPDIR": str(self.temp),
            "XDG_STATE_HOME": str(self.folder / "xdg"),
            "SDCP_CACHE_SHM_DIR": str(self.shm),
            "SDCP_ALWAYS_SPECULATE": "true",
            BRAKES: str(self.brakes),
        }
        self.program, self.module = [sys.executable], "sdcp"
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            if process.poll() is None:
                for each in (*psutil.Process(process.pid).children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            with process:
                pass

    def python(self, *args, environ=(), **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        process = subprocess.Popen(
            [*map(str, (*self.program, *args))],
            env=self.environ | dict(environ),
            cwd=self.folder,
            text=True,
            **streams,
        )
        self._started.append(process)
        return process

    def start(self, *args, **options):
        return self.python("-m", self.module, *args, **options)

    def daemon(self, *args, **options):
        """Its `log` is the file that gets its stderr."""
        log = self.folder / f"{args[0]}-{len(self._started)}.log"
        with log.open("w") as file:
            process = self.start(*args, stderr=file, **options)
        process.log = log
        return process

    def run(self, *args, **options):
        """The standard output of a command that must succeed."""
        process = self.start(*args, **options)
        out, errors = process.communicate(timeout=3 * PATIENCE_S)
        assert process.returncode == 0, errors
        return out

    def refusal(self, *args, **options):
        """The one line of a command that must fail."""
        process = self.start(*args, **options)
        out, errors = process.communicate(timeout=PATIENCE_S)
        assert process.returncode in (1, 2) and not out, errors
        (line,) = errors.splitlines()
        assert line.startswith("sdcp: ")
        return line

    def leftovers(self):
        return [*self.temp.iterdir(), *self.shm.iterdir()]


class Api:
    def __init__(self, port, process, key=None):
        self.url = f"http://127.0.0.1:{port}"
        self.process = process
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=PATIENCE_S, trust_env=False, verify=False
        )

    def health(self):
        assert self.process.poll() is None, self.process.log.read_text()
        try:
            return self.http.get("/health").status_code
        except httpx.TransportError:
            return None

    def wait(self, instances, patience_s=PATIENCE_S):
        def all_there():
            return self.health() == 200 and len(self.alive()) == instances

        until(all_there, "every instance", patience_s)
        return self

    def status(self):
        return self.http.get("/sdcp/status").raise_for_status().json()

    def alive(self):
        return [instance for instance in self.status()["instances"] if instance["alive"]]

    def complete(self, **body):
        response = self.http.post("/v1/completions", json={"ignore_eos": True, **body})
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, **body):
        """Yields the text of each event."""
        body = {"ignore_eos": True, "stream": True, **body}
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    assert "error" not in event, event
                    yield event["choices"][0]["text"]


class Served(Api):
    """`sdcp serve`, with JSON logs."""

    def __init__(self, shell, *args, key=None, environ=()):
        (port,) = free_ports(1)
        self.state = shell.folder / "state"
        flags = ["--port", port, "--state-dir", self.state, "--log-format", "json", *args]
        flags += ["--api-key", key] if key else []
        process = shell.daemon("serve", *flags, environ=environ)
        super().__init__(port, process, key)

    def roster(self):
        return json.loads((self.state / "cluster.json").read_text())["instances"]

    def pids(self):
        return {instance["uri"]: instance["pid"] for instance in self.roster()}

    def logged(self):
        text = self.process.log.read_text()
        return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


class Terminal:
    """A command on a pseudo-terminal, which is its controlling one, so that Ctrl-C is a signal."""

    def __init__(self, shell, *args):
        self._near, far = os.openpty()
        os.set_blocking(self._near, False)
        begin = (
            "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
            "from sdcp.cli.main import main; main()"
        )
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), far)
        environ = {"TERM": "xterm", "NO_COLOR": "", "INPUTRC": os.devnull}
        self.process = shell.python(
            "-c", begin, *args, environ=environ, start_new_session=True, **streams
        )
        os.close(far)
        self._shown, self._seen = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._near)

    def type(self, keys):
        os.write(self._near, keys.encode())

    def expect(self, text):
        """Waits for this text, and returns what was shown since the last call, up to its end."""

        def shown():
            with suppress(OSError):
                self._shown += os.read(self._near, 1 << 16)
            return text.encode() in self._shown[self._seen :]

        until(shown, repr(text))
        start, self._seen = self._seen, self._shown.index(text.encode(), self._seen) + len(text)
        return self._shown[start : self._seen].decode(errors="replace")
