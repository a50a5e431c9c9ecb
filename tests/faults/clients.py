"""Streaming clients that record what they receive."""

import random
import ssl
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field

import httpx
import openai

import sdcp
from tests.faults.cluster import FRONTS, KEY, PATIENCE_S, Broken

CALLERS = [(host, resumes) for host in FRONTS for resumes in (True, False)]
_PROMPTS = (
    "Count from one to thirty in words.",
    "Tell a story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "Repeat three times: 春眠不觉晓，处处闻啼鸟 🌸",  # noqa: RUF001 (characters that span tokens)
)
_SILENCE_S = 4
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # saves loading the public authorities


def fixed_requests(count, max_tokens):
    """Greedy and seeded in turn, so each has one right answer."""
    requests = []
    for number in range(count):
        prompt = _PROMPTS[number // 2 % len(_PROMPTS)]
        body = {"messages": [{"role": "user", "content": prompt}]}
        if number % 3 == 2:
            body = {"prompt": prompt}
        body |= {"temperature": 0.9, "seed": number} if number % 2 else {"temperature": 0}
        if number >= 2 * len(_PROMPTS):
            body["frequency_penalty"] = 0.5
        requests.append(body | {"max_tokens": max_tokens, "ignore_eos": True})
    return requests


@dataclass(eq=False)
class History:
    """One request as its client saw it. Times are monotonic."""

    body: dict
    router: str  # the first one asked
    resumes: bool
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None
    session: str | None = None
    tokens: list = field(default_factory=list)
    times: list = field(default_factory=list)  # of each token
    text: str = ""
    finishes: list = field(default_factory=list)
    cancelled: bool = False
    error: Exception | None = None

    def take(self, chunk):
        self.session = chunk["id"]
        for choice in chunk["choices"]:
            self.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
            for token in choice.get("sdcp", {}).get("tokens", ()):
                self.times.append(time.monotonic())
                self.tokens.append(token["id"])
            if choice["finish_reason"]:
                self.finishes.append(choice["finish_reason"])

    def spans(self, *moments):
        return bool(self.times) and all(self.times[0] < at < self.times[-1] for at in moments)

    def difference(self, reference):
        """None if it is the reference or, having been cut short, a beginning of it."""
        whole = not self.cancelled and self.error is None
        tokens, text = reference.tokens, reference.text
        if not whole:
            tokens, text = tokens[: len(self.tokens)], text[: len(self.text)]
        if self.tokens != tokens:
            return f"{self.session} has the tokens {self.tokens}, not {tokens}"
        if self.text != text:
            return f"{self.session} has the text {self.text!r}, not {text!r}"
        if whole and self.finishes != reference.finishes:
            return f"{self.session} finished with {self.finishes}, not {reference.finishes}"
        return None


class Caller:
    """With `resumes`, our own client on every router. Else the official one, without retries."""

    def __init__(self, cluster, router, resumes):
        self.router, self.resumes = router, resumes
        self._urls = [cluster.apis[host] for host in sorted(FRONTS, key=lambda h: h != router)]
        self._stock = openai.OpenAI(
            base_url=f"{self._urls[0]}/v1",
            api_key=KEY,
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=httpx.Client(trust_env=False, verify=False),
        )

    def close(self):
        self._stock.close()

    def ask(self, history, cancel_after=None, **speculation):
        body = history.body | {"model": "small", "sdcp": {"tokens": True, **speculation}}
        try:
            with closing(self._chunks(body)) as chunks:
                for chunk in chunks:
                    history.take(chunk)
                    if cancel_after is not None and len(history.tokens) >= cancel_after:
                        history.cancelled = True
                        break
        except Exception as error:
            history.error = error
        history.ended = time.monotonic()

    def _chunks(self, body):
        chat = "messages" in body
        if self.resumes:  # a new client, because one takes its URLs in turn
            with sdcp.Client(self._urls, KEY, silence_s=_SILENCE_S, tls=_NO_TLS) as client:
                yield from client.chat(**body) if chat else client.complete(**body)
            return
        extra = {key: body.pop(key) for key in ("sdcp", "ignore_eos")}
        create = (self._stock.chat if chat else self._stock).completions.create
        with create(**body, stream=True, extra_body=extra) as stream:
            for chunk in stream:
                yield chunk.to_dict()


class Load:
    """A context manager: a thread for each (router, resumes) pair, each asking without pause.

    It first records the references, one at a time and with no drafter.
    """

    def __init__(self, cluster, requests, callers, seed):
        self.histories, self.requests = [], requests
        self._cluster, self._references = cluster, {}
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(
                target=self._run, args=(*caller, random.Random(f"{seed}/{number}")), daemon=True
            )
            for number, caller in enumerate(callers)
        ]

    def __enter__(self):
        with closing(Caller(self._cluster, FRONTS[0], resumes=False)) as caller:
            for body in self.requests:
                history = self._references[repr(body)] = History(body, caller.router, False)
                caller.ask(history, drafters=[])
                assert len(history.tokens) == body["max_tokens"], history.error
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        if kind is None:
            self._cluster.wait(lambda: [h.session or h for h in self.running()], "streams to end")
            for thread in self._threads:
                thread.join()

    def _run(self, router, resumes, rng):
        with closing(Caller(self._cluster, router, resumes)) as caller:
            while not self._stop.is_set():
                self.turn(caller, rng)

    def turn(self, caller, rng):
        self.ask(caller, rng.choice(self.requests), m_max=rng.choice((1, 2, 4)))

    def ask(self, caller, body, **options):
        history = History(body, caller.router, caller.resumes)
        self.histories.append(history)
        caller.ask(history, **options)
        if history.error is not None:
            self.rest(1)

    def rest(self, seconds):
        self._stop.wait(seconds)

    def running(self):
        return [history for history in self.histories if history.ended is None]

    def wait_for_streams(self, router=None, resumes=None):
        """Until a stream is in its first half, and so will need the cluster for a while yet."""

        def none():
            return not any(
                0 < len(h.tokens) < h.body["max_tokens"] / 2
                and router in (None, h.router)
                and resumes in (None, h.resumes)
                for h in self.running()
            )

        self._cluster.wait(none, "a new stream")

    def wait_for_progress(self):
        """Until every running stream has had another token, or has ended."""
        counts = {history: len(history.tokens) for history in self.running()}

        def stuck():
            return [h.session for h, n in counts.items() if len(h.tokens) == n and not h.ended]

        self._cluster.wait(stuck, "streams to go on")

    def failures(self, is_excused=lambda _: False):
        return [
            f"{h.session} from {h.router} to {'sdcp.Client' if h.resumes else 'openai'} failed "
            f"after {len(h.tokens)} tokens: {h.error!r}"
            for h in self.histories
            if h.ended and h.error and not is_excused(h)
        ]

    def check(self, is_excused=lambda _: False):
        if wrong := self.differences() + self.failures(is_excused):
            raise Broken("\n".join(wrong))

    def differences(self):
        ended = [history for history in self.histories if history.ended is not None]
        pairs = [(h, self._references.get(repr(h.body))) for h in ended]
        return [wrong for h, reference in pairs if reference and (wrong := h.difference(reference))]
