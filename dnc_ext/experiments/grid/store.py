"""A cell's files. They are named by all that its result depends on."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnc_ext.errors import InputError, first_line
from dnc_ext.files import write_atomically

CELL_FORMAT = 1


def cell_key(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class CellFiles:
    out: Path
    key: str

    @property
    def record(self) -> Path:
        return self.out / "cells" / f"{self.key}.json"

    @property
    def adapter(self) -> Path:
        return self.out / "adapters" / f"{self.key}.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.out / "work" / f"{self.key}.checkpoint"

    @property
    def lock(self) -> Path:
        return self.out / "work" / f"{self.key}.lock"

    def write(self, record: dict[str, Any]) -> None:
        text = json.dumps({"format": CELL_FORMAT, **record})
        write_atomically(self.record, f"{text}\n".encode())

    def read(self) -> dict[str, Any]:
        """The record. Its "status" is "finished" or "failed", or "pending" if there is none."""
        try:
            record = json.loads(self.record.read_bytes())
            if not (newer := record["format"] > CELL_FORMAT):
                needed = {"finished": {"scores", "facts"}, "failed": {"error"}}[record["status"]]
                if missing := (needed | {"ended"}) - record.keys():
                    raise KeyError(min(missing))
        except FileNotFoundError:
            return {"status": "pending"}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"cannot read the cell {self.record}: {first_line(error)}; remove it to redo it"
            ) from error
        if newer:
            raise InputError(f"{self.record} has the format {record['format']}; upgrade dnc_ext")
        return record
