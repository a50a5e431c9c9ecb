# mypy: disable-error-code="type-arg"
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Calls(_message.Message):
    __slots__ = ("calls",)
    CALLS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    def __init__(self, calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ...) -> None: ...

class Replies(_message.Message):
    __slots__ = ("replies", "welcome")
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    welcome: Welcome
    def __init__(self, replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("uri", "staging", "max_object_bytes")
    URI_FIELD_NUMBER: _ClassVar[int]
    STAGING_FIELD_NUMBER: _ClassVar[int]
    MAX_OBJECT_BYTES_FIELD_NUMBER: _ClassVar[int]
    uri: str
    staging: str
    max_object_bytes: int
    def __init__(self, uri: _Optional[str] = ..., staging: _Optional[str] = ..., max_object_bytes: _Optional[int] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("id", "put", "locate", "delete", "create_log", "read_log", "append", "reclaim_bytes", "present", "release_log", "probe")
    ID_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    LOCATE_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    CREATE_LOG_FIELD_NUMBER: _ClassVar[int]
    READ_LOG_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    RECLAIM_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    RELEASE_LOG_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    id: int
    put: Put
    locate: Locate
    delete: str
    create_log: str
    read_log: str
    append: Appends
    reclaim_bytes: int
    present: Refs
    release_log: str
    probe: bool
    def __init__(self, id: _Optional[int] = ..., put: _Optional[_Union[Put, _Mapping]] = ..., locate: _Optional[_Union[Locate, _Mapping]] = ..., delete: _Optional[str] = ..., create_log: _Optional[str] = ..., read_log: _Optional[str] = ..., append: _Optional[_Union[Appends, _Mapping]] = ..., reclaim_bytes: _Optional[int] = ..., present: _Optional[_Union[Refs, _Mapping]] = ..., release_log: _Optional[str] = ..., probe: _Optional[bool] = ...) -> None: ...

class Put(_message.Message):
    __slots__ = ("ref", "staged", "lease_ms")
    REF_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    LEASE_MS_FIELD_NUMBER: _ClassVar[int]
    ref: str
    staged: int
    lease_ms: int
    def __init__(self, ref: _Optional[str] = ..., staged: _Optional[int] = ..., lease_ms: _Optional[int] = ...) -> None: ...

class Locate(_message.Message):
    __slots__ = ("ref", "lease_ms")
    REF_FIELD_NUMBER: _ClassVar[int]
    LEASE_MS_FIELD_NUMBER: _ClassVar[int]
    ref: str
    lease_ms: int
    def __init__(self, ref: _Optional[str] = ..., lease_ms: _Optional[int] = ...) -> None: ...

class Refs(_message.Message):
    __slots__ = ("refs",)
    REFS_FIELD_NUMBER: _ClassVar[int]
    refs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refs: _Optional[_Iterable[str]] = ...) -> None: ...

class Appends(_message.Message):
    __slots__ = ("refs", "records", "etags")
    REFS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    ETAGS_FIELD_NUMBER: _ClassVar[int]
    refs: _containers.RepeatedScalarFieldContainer[str]
    records: _containers.RepeatedScalarFieldContainer[bytes]
    etags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refs: _Optional[_Iterable[str]] = ..., records: _Optional[_Iterable[bytes]] = ..., etags: _Optional[_Iterable[str]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "failure", "path", "records", "etags", "refused", "present")
    class RefusedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Failure
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    ETAGS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    id: int
    failure: Failure
    path: str
    records: bytes
    etags: _containers.RepeatedScalarFieldContainer[str]
    refused: _containers.MessageMap[int, Failure]
    present: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, id: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., path: _Optional[str] = ..., records: _Optional[bytes] = ..., etags: _Optional[_Iterable[str]] = ..., refused: _Optional[_Mapping[int, Failure]] = ..., present: _Optional[_Iterable[bool]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "detail")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNAVAILABLE: _ClassVar[Failure.Kind]
        MISSING: _ClassVar[Failure.Kind]
        DENIED: _ClassVar[Failure.Kind]
        CONFLICT: _ClassVar[Failure.Kind]
        FULL: _ClassVar[Failure.Kind]
    UNAVAILABLE: Failure.Kind
    MISSING: Failure.Kind
    DENIED: Failure.Kind
    CONFLICT: Failure.Kind
    FULL: Failure.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    kind: Failure.Kind
    detail: str
    def __init__(self, kind: _Optional[_Union[Failure.Kind, str]] = ..., detail: _Optional[str] = ...) -> None: ...
