"""Conversion of a run's log to TensorBoard's event format."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

EVENT_FILE = "events.out.tfevents.deeppose"


def extract_scalars(entry: Mapping[str, Any]) -> dict[str, float]:
    """Return the metrics in a log entry, under tags such as `stage1/validation/PCP`."""
    values = {f"validation/{name}": value for name, value in entry.get("validation", {}).items()}
    values |= {"loss": entry["loss"]} if "loss" in entry else {}
    return {f"stage{entry['stage']}/{name}": value for name, value in values.items()}


def serialise_events(entries: Iterable[Mapping[str, Any]], elapsed_seconds: float) -> bytes:
    """Return log `entries` as event records, for a run that has lasted `elapsed_seconds` so far."""
    content = b""
    for entry in entries:
        scalars = extract_scalars(entry)
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        wall_time = time.time() - elapsed_seconds + entry["seconds"]
        event = Event(wall_time=wall_time, step=entry["step"], summary=Summary(value=values))
        for field in (event.ByteSize().to_bytes(8, "little"), event.SerializeToString()):
            content += field + masked_crc32c(field).to_bytes(4, "little")
    return content
