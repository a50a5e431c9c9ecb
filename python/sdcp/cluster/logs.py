"""Log lines on stderr, as text or JSON."""

import json
import logging
import warnings
from datetime import UTC, datetime

from sdcp.config.settings import LogSettings

_OFF = logging.CRITICAL + 1


class Lines(logging.Formatter):
    """Formats a record as a line of text or a JSON object."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "session": getattr(record, "session", None),
            "request": getattr(record, "request", None),
            "message": record.getMessage(),
            "error": self.formatException(record.exc_info) if record.exc_info else None,
        }
        if self._as_json:
            return json.dumps({name: value for name, value in entry.items() if value is not None})
        # A peer's words end up in messages, and must not forge a line or drive the terminal.
        message = "".join(c if c.isprintable() else " " for c in record.getMessage())
        ids = "".join(f" {name}={entry[name]}" for name in ("session", "request") if entry[name])
        line = f"{entry['time']} {record.levelname:<7} {record.name}[{record.process}]{ids}"
        return f"{line} {message}" + (f"\n{entry['error']}" if entry["error"] else "")


def configure(settings: LogSettings) -> None:
    """Sets up logging. Libraries stay at warnings: their debug lines can hold request bodies."""
    level = _OFF if settings.level == "off" else getattr(logging, settings.level.upper())
    handler = logging.StreamHandler()
    handler.setFormatter(Lines(settings.format == "json"))
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("sdcp").setLevel(level)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # a closed stderr is no reason to fail
    if level == _OFF:
        logging.disable()  # some libraries bring handlers of their own
        warnings.simplefilter("ignore")
