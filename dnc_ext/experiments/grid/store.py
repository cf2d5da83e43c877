"""A cell's files. They are named by all that its result depends on."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from dnc_ext.errors import InputError, failing_as
from dnc_ext.files import write_atomically

CELL_FORMAT = 1


def cell_key(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


class CellFiles:
    def __init__(self, out: Path, key: str) -> None:
        self.key, self.record = key, out / "cells" / f"{key}.json"
        self.adapter = out / "adapters" / f"{key}.safetensors"
        self.checkpoint = out / "work" / f"{key}.checkpoint"
        self.lock = self.checkpoint.with_suffix(".lock")

    def write(self, record: dict[str, Any]) -> None:
        text = json.dumps({"format": CELL_FORMAT, **record})
        write_atomically(self.record, f"{text}\n".encode())

    def read(self) -> dict[str, Any]:
        """The record. Its "status" is "finished" or "failed", or "pending" if there is none."""
        what, remedy = f"cannot read the cell {self.record}", "remove it to redo it"
        faults = OSError, ValueError, KeyError, TypeError
        with failing_as(what, *faults, remedy=remedy), suppress(FileNotFoundError):
            record = json.loads(self.record.read_bytes())
            if (version := record["format"]) > CELL_FORMAT:
                raise InputError(f"{self.record} has the format {version}; upgrade dnc_ext")
            needed = {"finished": {"scores", "facts"}, "failed": {"error"}}[record["status"]]
            if missing := (needed | {"ended"}) - record.keys():
                raise KeyError(min(missing))
            return record
        return {"status": "pending"}
