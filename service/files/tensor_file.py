"""The one binary format: safetensors, with a format version, JSON notes and a checksum in its metadata."""

import json
import zlib
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from stampede.arrays import Arrays
from stampede.errors import BadInput
from stampede.service.files.storage import Storage

FORMAT = 2


class Damaged(BadInput):
    """A file is missing, cut off or changed."""


def write_tensors(storage: Storage, name: str, arrays: Arrays, notes: dict[str, Any]) -> None:
    storage.write(name, tensors_to_bytes(arrays, notes))


def tensors_to_bytes(arrays: Arrays, notes: dict[str, Any]) -> bytes:
    text = json.dumps(notes)
    metadata = {"format": str(FORMAT), "notes": text, "crc32": str(_checksum(arrays, text))}
    return safetensors.numpy.save(arrays, metadata)


def read_tensors(storage: Storage, name: str) -> tuple[Arrays, dict[str, Any]]:
    try:
        data = storage.read(name)
        arrays = safetensors.numpy.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        check_format(storage, name, int(metadata["format"]))
        if int(metadata["crc32"]) != _checksum(arrays, metadata["notes"]):
            raise ValueError("its checksum is wrong")
        return arrays, json.loads(metadata["notes"])
    except (safetensors.SafetensorError, FileNotFoundError, KeyError, ValueError) as error:
        raise Damaged(f"{storage.describe(name)} is damaged or is not Stampede's: {error}") from None
    except OSError as error:
        raise BadInput(f"Cannot read {storage.describe(name)}: {error}") from None


def check_format(storage: Storage, name: str, version: int) -> None:
    if version > FORMAT:
        raise BadInput(f"{storage.describe(name)} has format {version}, from a newer Stampede. Upgrade.")


def _checksum(arrays: Arrays, notes: str) -> int:
    """The CRC of the notes, and then of each array's name and bytes in the order of the names."""
    total = zlib.crc32(notes.encode())
    for name in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[name]).data, zlib.crc32(name.encode(), total))
    return total
