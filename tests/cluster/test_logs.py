import json
import logging

from sdcp.cluster.logs import Lines

RECORD = logging.makeLogRecord(
    {"name": "sdcp.x", "levelname": "INFO", "msg": "said %s", "args": ("a\nb",), "session": "S1"}
)


def test_a_record_is_one_line_with_its_session():
    assert Lines(as_json=False).format(RECORD).endswith(" session=S1 said a b")
    entry = json.loads(Lines(as_json=True).format(RECORD))
    assert (entry["level"], entry["session"], entry["message"]) == ("info", "S1", "said a\nb")
