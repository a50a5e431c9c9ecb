"""The routes that show a prompt's tokens or text, in vLLM's and llama-server's shapes."""

import secrets
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response

from sdcp.api.http.body import Body, Uploads, parse_json
from sdcp.api.http.responses import LargeJson, LazyArray, json_response
from sdcp.api.numbers import TokenIds
from sdcp.api.openai.logprobs import lazily
from sdcp.api.openai.schema import ChatBody, Generate, TextBody
from sdcp.frontend import request as neutral
from sdcp.frontend.chat.model import format_of
from sdcp.frontend.chat.toolset import ToolSet
from sdcp.frontend.echo import MAX_SPELT_BYTES, spelt_bytes
from sdcp.frontend.jobs import Jobs
from sdcp.frontend.params import BadParameter, Params
from sdcp.frontend.prepare import PreparedRequest
from sdcp.frontend.request import Conversation, Json
from sdcp.models import Tokenizer

# The fields of `Params` that a rendered request reports. vLLM's have the same names.
_SAMPLING = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output"),
    *("logprobs", "prompt_logprobs"),
)


class TokenizeText(Body):
    """The body of `/tokenize` for a text."""

    model: str = ""
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def request(self) -> neutral.Request:
        special = self.add_special_tokens
        return neutral.Request([self.prompt], Params(), self.model, add_special_tokens=special)


class TokenizeChat(ChatBody):
    """The body of `/tokenize` for a chat."""

    return_token_strs: bool = False


class TokenizeContent(Body):
    """The body of `/tokenize` as llama-server has it."""

    unsupported = {"parse_special": (True,)}  # noqa: RUF012

    model: str = ""
    content: str
    add_special: bool = False
    with_pieces: bool = False

    def request(self) -> neutral.Request:
        special = self.add_special
        return neutral.Request([self.content], Params(), self.model, add_special_tokens=special)


class Detokenize(Body):
    """The body of `/detokenize`."""

    model: str = ""
    tokens: TokenIds


class TokenRoutes:
    """Adds the routes to `app`. None of them starts a session."""

    def __init__(self, app: FastAPI, uploads: Uploads, jobs: Jobs) -> None:
        self._uploads = uploads
        self._preparer = jobs.preparer
        app.post("/tokenize")(partial(self._aside, self._tokenize))
        app.post("/detokenize")(partial(self._aside, self._detokenize))
        app.post("/apply-template")(partial(self._aside, self._apply_template))
        app.post("/v1/chat/completions/render")(partial(self._render, ChatBody))
        app.post("/v1/completions/render")(partial(self._render, TextBody))
        app.get("/tokenizer_info")(self._info)

    async def _aside(self, answer: Callable[[bytes, Json], Json], request: Request) -> Response:
        data, models = await self._uploads.read_within_rate(request), self._preparer.models
        contexts = {name: self._preparer.context(model) for name, model in models.items()}

        def respond() -> Response:
            document = answer(data, contexts)
            is_lazy = isinstance(document.get("tokens"), LazyArray)
            return LargeJson(document, {}) if is_lazy else json_response(document)

        return await self._preparer.aside(respond, len(data), request.auth.tenant)

    def _tokenize(self, data: bytes, contexts: Json) -> Json:
        members = parse_json(data)
        given = (
            {k for k, v in members.items() if v is not None} if isinstance(members, dict) else ()
        )
        body: TokenizeText | TokenizeChat | TokenizeContent
        if "messages" in given:
            body = TokenizeChat.parse(data)
        else:
            body = (TokenizeContent if "content" in given else TokenizeText).parse(data)
        model, [tokens] = self._preparer.tokenize(body.request())
        if isinstance(body, TokenizeContent):
            return {"tokens": _with_pieces(model.tokenizer, tokens) if body.with_pieces else tokens}
        names = [model.tokenizer.pieces.get(t) for t in tokens] if body.return_token_strs else None
        context = contexts[model.target.name]
        return {
            "count": len(tokens),
            "max_model_len": context,
            "tokens": tokens,
            "token_strs": names,
        }

    def _detokenize(self, data: bytes, _contexts: Json) -> Json:
        body = Detokenize.parse(data)
        model = self._preparer.model(body.model)
        vocab = max(model.target.vocab, model.tokenizer.size)
        if (token := next((t for t in body.tokens if not 0 <= t < vocab), None)) is not None:
            raise BadParameter("tokens", f"holds {token}, but ids are from 0 to {vocab - 1}")
        if spelt_bytes(model.tokenizer, body.tokens) > MAX_SPELT_BYTES:
            raise BadParameter("tokens", f"may spell at most {MAX_SPELT_BYTES} bytes")
        spell = model.tokenizer.token_bytes
        spelt = b"".join(spell(token, first=not at) for at, token in enumerate(body.tokens))
        return dict.fromkeys(("prompt", "content"), spelt.decode(errors="replace"))

    def _apply_template(self, data: bytes, _contexts: Json) -> Json:
        request = ChatBody.parse(data).request()
        form, [chat] = format_of(self._preparer.model(request.model).tokenizer), request.prompts
        assert isinstance(chat, Conversation)
        return {"prompt": form.render(chat, ToolSet(request.tools, request.tool_choice).described)}

    async def _render(self, kind: type[Generate], request: Request) -> Response:
        data, tenant = await self._uploads.read_within_rate(request), request.auth.tenant
        parse = cache(lambda: kind.parse(data))
        prepared = await self._preparer.prepare(lambda: parse().request(), len(data), tenant)

        def answer() -> Response:
            rendered = [_rendered(prepared, prompt, parse()) for prompt in prepared.prompts]
            return json_response(rendered[0] if kind is ChatBody else rendered)

        return await self._preparer.aside(answer, len(data), tenant)

    async def _info(self, model: str = "") -> Response:
        tokenizer = self._preparer.model(model).tokenizer
        known = {"tokenizer_class": type(tokenizer).__name__, "eos_token": None, **tokenizer.named}
        return json_response(known | {"chat_template": tokenizer.templates.get("default")})


def _with_pieces(tokenizer: Tokenizer, tokens: list[int]) -> LazyArray:
    def piece(data: bytes) -> Any:
        try:
            return data.decode()
        except UnicodeDecodeError:
            return list(data)

    return lazily({"id": token, "piece": piece(tokenizer.token_bytes(token))} for token in tokens)


def _rendered(prepared: PreparedRequest, prompt: list[int], body: Generate) -> Json:
    params = prepared.params
    return {
        "request_id": secrets.token_hex(16),
        "token_ids": prompt,
        "sampling_params": {"n": prepared.n} | {name: getattr(params, name) for name in _SAMPLING},
        "model": prepared.model.target.name,
        "stream": body.stream,
        "cache_salt": params.cache_salt or None,
        "priority": params.priority,
    }
