"""Request bodies: bounded while they arrive, then read strictly. Errors name the key at fault."""

import asyncio
import json
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from starlette.requests import ClientDisconnect, Request

from sdcp.api.http.responses import ApiError
from sdcp.api.options import ApiOptions
from sdcp.frontend.tenants import Tenants
from sdcp.router.request import Overloaded

MAX_VALUES = 1 << 20
MAX_STRUCTURES = 1 << 18  # objects, arrays and strings, which cost far more than numbers
_MAX_DEPTH = 100
_MAX_INDENTS = 1 << 18
_SPARED_BYTES = 64 << 10
_SLICE_CHARS = 64 << 10

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]


class Uploads:
    """Reads request bodies, within one memory budget for all that are arriving."""

    def __init__(self, options: ApiOptions, tenants: Tenants) -> None:
        self._options = options
        self._tenants = tenants
        self._arriving = Counter[object]()  # bytes, by tenant

    async def read_within_rate(self, request: Request) -> bytes:
        """Reads a body, unless its key is past its rate: no work is spent on such a request."""
        self._tenants.check_rate(request.auth.tenant)
        return await self.read(request)

    async def read(self, request: Request) -> bytes:
        """Reads a body. Its start is outside the budget, so stalled uploads block no small one.

        A key may always have one body's worth arriving, whatever the others do.
        """
        tenant = request.auth.tenant
        limit, budget = self._options.max_body_bytes, self._options.buffered_bytes
        too_large = f"the body is over {limit} bytes", "request_too_large"
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, *too_large)
        data, charged = bytearray(), 0
        try:
            async with asyncio.timeout(self._options.body_timeout_s):
                async for part in request.stream():
                    data += part
                    if len(data) > limit:
                        raise ApiError(413, *too_large)
                    more = max(0, len(data) - _SPARED_BYTES) - charged
                    own = self._arriving[tenant] + more
                    if more and own > limit and self._arriving.total() + more > budget:
                        raise Overloaded(f"over {budget} bytes of requests are arriving at once")
                    self._arriving[tenant] = own
                    charged += more
            return bytes(data)
        except (TimeoutError, ClientDisconnect):
            raise ApiError(408, "the body did not arrive in time") from None
        finally:
            self._arriving -= Counter({tenant: charged})
            data.clear()  # a traceback would keep it until the next garbage collection


def parse_json(data: bytes) -> object:
    """Parses JSON in UTF-8, UTF-16 or UTF-32."""
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_shape(text)
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", "invalid_json") from None


def _check_shape(text: str) -> None:
    """Refuses too many values: parsing holds the GIL, and turns `{},` into seventy bytes."""
    if len(text) <= MAX_STRUCTURES:
        return
    values = structures = quotes = 0
    escaped = ""  # a backslash that ended the slice before
    for at in range(0, len(text), _SLICE_CHARS):
        piece = (escaped + text[at : at + _SLICE_CHARS]).replace("\\\\", "").replace('\\"', "")
        escaped = "\\" * piece.endswith("\\")
        runs = piece.split('"')
        bare = "".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        values += bare.count(",")
        structures += bare.count("{") + bare.count("[")
        if values >= MAX_VALUES or structures + quotes // 2 > MAX_STRUCTURES:
            message = (
                f"the body may hold {MAX_VALUES} JSON values, "
                f"of which {MAX_STRUCTURES} may be objects, arrays, strings and keys"
            )
            raise ApiError(413, message, "request_too_large")


class _Refused(ValueError):
    def __init__(self, key: str, neutral: tuple[object, ...]) -> None:
        leave = f"; leave it out or send {json.dumps(neutral[0])}" if neutral else ""
        super().__init__(f"is not supported{leave}")
        self.key = key


class Body(BaseModel):
    """A JSON object in a request. Null means absent, and an unknown key is refused by name."""

    model_config = ConfigDict(strict=True, frozen=True)
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # with the values that may pass
    harmless: ClassVar[tuple[str, ...]] = ()  # keys that are ignored
    nullable: ClassVar[tuple[str, ...]] = ()  # keys whose null is kept
    open_ended: ClassVar[bool] = False  # every unknown key is ignored

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, members: object) -> object:
        if not isinstance(members, dict):
            raise ValueError("must be a JSON object")
        known = _keys(cls)
        for key, value in () if cls.open_ended else members.items():
            if value is not None and key not in known and key not in cls.harmless:
                neutral = cls.unsupported.get(key, ())
                if value not in neutral:
                    raise _Refused(key, neutral)
        return {
            key: value
            for key, value in members.items()
            if key in known and (value is not None or key in cls.nullable)
        }

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(parse_json(data))
        except ValidationError as errors:
            raise _explain(errors) from None  # its own text quotes the prompt


@cache
def _keys(body: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in body.model_fields.items())


def by_member(key: str, bodies: Any) -> WrapValidator:
    """Reads an object as the one of a union of `bodies` whose literal `key` it has.

    Unlike pydantic's own unions, it names an unknown kind, and adds nothing to an error's path.
    """
    fields = {body: body.model_fields[key] for body in get_args(bodies) or (bodies,)}
    kinds = {kind: body for body, field in fields.items() for kind in get_args(field.annotation)}
    default = next((field.default for field in fields.values() if not field.is_required()), None)

    def read(value: object, _handler: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        kind = value.get(key) or default
        if not isinstance(kind, str):
            raise ValueError(f"needs a {key}, one of: {', '.join(kinds)}")
        if kind not in kinds:
            refused = f"has the {key} {kind[:100]!r}, which is not supported here"
            raise ValueError(f"{refused}; send one of: {', '.join(kinds)}")
        return kinds[kind].model_validate(value)

    return WrapValidator(read)


def check_nesting(value: T) -> T:
    """Refuses deep JSON: a template may indent it, so that its text is size times depth."""
    level: list[Any] = [value]
    indents = 0
    for depth in range(_MAX_DEPTH + 1):
        indents += depth * len(level)
        if indents > _MAX_INDENTS:
            raise ValueError(f"may have {_MAX_INDENTS} values, counting each once for each level")
        nests = (each for each in level if isinstance(each, dict | list))
        level = [item for n in nests for item in (n.values() if isinstance(n, dict) else n)]
        if not level:
            return value
    raise ValueError(f"may be nested at most {_MAX_DEPTH} deep")


def _explain(errors: ValidationError) -> ApiError:
    first = errors.errors(include_input=False)[0]
    steps, code = list(first["loc"]), "invalid_value"
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, _Refused):
        steps, code = [*steps, cause.key], "unsupported_parameter"
    if first["type"] == "missing":
        cause, code = "is required", "missing_required_parameter"
    complaint = cause or first["msg"].replace("Input should", "must")
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    return ApiError(400, f"{path or 'the body'} {complaint}", code, path or None)
