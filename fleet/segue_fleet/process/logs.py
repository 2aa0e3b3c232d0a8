"""Log output: lines for people, or one JSON object a line."""

import json
import logging
import os
from datetime import UTC, datetime


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {
            "time": time,
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logs(level: str, style: str, source: str) -> None:
    if style == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler = logging.StreamHandler()
    text = logging.Formatter(f"%(asctime)s.%(msecs)03d %(levelname)-7s {source}[%(process)d] %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json() if style == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("segue", "segue_fleet", "segue_router", "segue_schemas", "segue_worker"):
        logging.getLogger(package).setLevel(level.upper())
