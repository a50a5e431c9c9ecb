"""What both ends of an HTTP/2 connection do: settings, flow control and batched writes."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, cast

import hpack
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import ConnectionTerminated, DataReceived, Event
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame, SettingsFrame

from sdcp.transport.base import Identity
from sdcp.transport.tls.credentials import identify_peer

REVOKED = "its certificate has been revoked"

_WINDOW_BYTES = 16 << 20
_FRAME_BYTES = 64 << 10
_UNREAD_BYTES = 16 << 20  # bodies wait for the peer, so only a flood of PINGs or such gets here
_LINGER_S = 0.5
_FRAME_HEADER_BYTES = 9
_KNOWN_SETTINGS = frozenset(SettingCodes)
_HEADER_TABLE_BYTES = 4096


class _PlainEncoder(hpack.Encoder):
    """HPACK without Huffman coding, which in Python costs more than the few bytes it saves."""

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        return super().encode(headers, huffman)


class _BoundedH2(H2Connection):
    """h2's state machine, with bounds on what a peer can make it hold."""

    # Enough to know a frame that crosses a reset. h2's 65,536 would take megabytes a connection.
    MAX_CLOSED_STREAMS = 2048

    def _acknowledge_settings(self) -> list[Frame]:
        # h2 would keep as many of our headers as the peer allows, which may be 4 GiB of them.
        frames = super()._acknowledge_settings()
        if self.encoder.header_table_size > _HEADER_TABLE_BYTES:
            self.encoder.table_size_changes.pop()
            self.encoder.header_table_size = _HEADER_TABLE_BYTES
        return frames

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[Event]]:
        # h2 would refuse every later frame, but RFC 9113 6.8 lets open streams finish.
        event = ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]

    def _receive_settings_frame(self, frame: SettingsFrame) -> tuple[list[Frame], list[Event]]:
        # h2 would keep every unknown setting, and walk through them all at each later frame.
        frame.settings = {k: v for k, v in frame.settings.items() if k in _KNOWN_SETTINGS}
        return super()._receive_settings_frame(frame)

    def overflow(self) -> ErrorCodes | None:
        """The error for an oversized frame or header block, which h2 would buffer in full."""
        buffer = self.incoming_buffer
        if len(buffer._data) > _FRAME_HEADER_BYTES + _FRAME_BYTES:
            return ErrorCodes.FRAME_SIZE_ERROR
        if (parts := buffer._headers_buffer) and sum(len(p.data) for p in parts) > _FRAME_BYTES:
            return ErrorCodes.ENHANCE_YOUR_CALM
        return None


class Connection(asyncio.Protocol):
    """The base of both ends. Everything sent in one turn of the loop leaves in one write."""

    def __init__(self, *, client_side: bool, streams: int, header_bytes: int) -> None:
        self._loop = asyncio.get_running_loop()
        self.peer: Identity | None = None
        self.certificate = b""  # the peer's, in DER
        self.closing = False
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._transport: asyncio.Transport | None = None
        self._unsent: dict[int, memoryview] = {}
        self._flush_due = False
        self._paused = False
        self._h2 = _BoundedH2(
            H2Configuration(
                client_side=client_side,
                header_encoding="latin-1",
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
                normalize_inbound_headers=False,
            )
        )
        self._h2.encoder = _PlainEncoder()
        # As initial values these hold from the first frame, not from the peer's acknowledgement.
        self._h2.local_settings = Settings(
            client_side,
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.MAX_CONCURRENT_STREAMS: streams,
                SettingCodes.MAX_HEADER_LIST_SIZE: header_bytes,
                SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
                SettingCodes.MAX_FRAME_SIZE: _FRAME_BYTES,
            },
        )
        self._h2.max_inbound_frame_size = _FRAME_BYTES
        self._h2.decoder.max_header_list_size = header_bytes

    def _on_event(self, event: Event) -> None:
        raise NotImplementedError

    def _on_sent(self, stream_id: int) -> None:
        """The last byte of a message has left `_unsent`."""

    def _on_close(self, reason: str) -> None:
        """Called once, when the connection ends. Nothing more is sent or received."""
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        tls = transport.get_extra_info("ssl_object")
        if self.closing or tls.selected_alpn_protocol() != "h2":
            self.abort("the peer does not offer HTTP/2")
            return
        self.certificate = tls.getpeercert(binary_form=True)
        self.peer = identify_peer(tls)
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(4 * _WINDOW_BYTES)
        self._flush_soon()

    def data_received(self, data: bytes) -> None:
        if self.closing:
            return
        try:
            events = self._h2.receive_data(data)
        except (ProtocolError, ValueError) as error:
            self.close(f"the peer broke the rules of HTTP/2 ({error})", None)
            return
        if code := self._h2.overflow():
            self.close("the peer sent a frame or headers that are too large", code)
            return
        for event in events:
            if self.closing:
                return
            if type(event) is DataReceived:
                # Each end bounds what it keeps by refusing the message, not by a shut window.
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            self._on_event(event)
        self._flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop(f"the connection was lost ({exc})" if exc else "the peer closed the connection")
        self._transport = None
        if not self.closed.done():
            self.closed.set_result(None)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._flush_soon()

    def close(self, reason: str, code: ErrorCodes | None = ErrorCodes.NO_ERROR) -> None:
        """Sends what is ready and a GOAWAY (h2 has queued one if `code` is None), then closes."""
        if code is not None:
            self._flush()
        if self.closing or self._transport is None:
            self._stop(reason)
            return
        if code is not None:
            self._h2.close_connection(code)
        self._transport.write(self._h2.data_to_send())
        self._stop(reason)
        self._transport.close()
        self._loop.call_later(_LINGER_S, self.abort, reason)

    def abort(self, reason: str) -> None:
        self._stop(reason)
        if self._transport is not None:
            self._transport.abort()

    def _stop(self, reason: str) -> None:
        if not self.closing:
            self.closing = True
            self._unsent.clear()
            self._on_close(reason)

    def _send(self, stream_id: int, headers: Iterable[tuple[str, str]], body: bytes) -> None:
        view = memoryview(body).cast("B") if body else None
        self._h2.send_headers(stream_id, headers, end_stream=view is None)
        if view is None:
            self._on_sent(stream_id)
        else:
            self._unsent[stream_id] = view
        self._flush_soon()

    def _reset(self, stream_id: int, code: ErrorCodes) -> None:
        self._unsent.pop(stream_id, None)
        if not self.closing:
            with suppress(ProtocolError):  # it may have ended already
                self._h2.reset_stream(stream_id, code)
            self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self.closing or self._transport is None or self._transport.is_closing():
            return
        if self._unsent and not self._paused:
            self._frame_bodies()
        if data := self._h2.data_to_send():
            self._transport.write(data)
            if self._paused and self._transport.get_write_buffer_size() > _UNREAD_BYTES:
                self.abort("the peer does not read")

    def _frame_bodies(self) -> None:
        """Frames a bounded share of the waiting bodies, so a large one delays nothing for long."""
        budget = 4 * _FRAME_BYTES
        frame_bytes = self._h2.max_outbound_frame_size
        for stream_id in list(self._unsent):
            rest = self._unsent[stream_id]
            try:
                size = min(len(rest), budget, self._h2.local_flow_control_window(stream_id))
                for start in range(0, size, frame_bytes):
                    end = min(start + frame_bytes, size)
                    self._h2.send_data(stream_id, rest[start:end], end_stream=end == len(rest))
            except ProtocolError:  # reset by a frame whose event is still to come
                continue
            if size <= 0:
                continue
            del self._unsent[stream_id]
            if size < len(rest):
                self._unsent[stream_id] = rest[size:]
            else:
                self._on_sent(stream_id)
            budget -= size
            if not budget:
                self._flush_soon()
                return


def length_header(body: bytes) -> list[tuple[str, str]]:
    """Content-Length, so a peer can refuse a large body early. On small ones it churns HPACK."""
    return [("content-length", str(len(body)))] if len(body) > _FRAME_BYTES else []


def join_headers(fields: Iterable[tuple[Any, Any]]) -> dict[str, str]:
    """Received headers by name, with the values of a repeated one joined (RFC 9110 5.3)."""
    headers: dict[str, str] = {}
    for name, value in fields:
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
