"""Packing the digests of a model's training images into about 4.5 bytes each; JSON takes 16."""

import re
import zlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8

PACKED_DIGESTS_KEY = "training_images"  # of an array in a model file
DIGEST_BYTE_COUNT = 6
MAX_COMPRESSION_RATIO = 4  # random digests cannot reach it, so it only limits a corrupt file
_DIGEST_PATTERN = re.compile(f"[0-9a-f]{{{2 * DIGEST_BYTE_COUNT}}}")


def pack_digests(entries: Sequence[str]) -> tuple[UInt8[np.ndarray, "bytes"], list[str]]:
    """Return the packed digests, and the other `entries`, which are paths of unreadable images."""
    digests = set(filter(_DIGEST_PATTERN.fullmatch, entries))
    rows = np.frombuffer(bytes.fromhex("".join(sorted(digests))), np.uint8)
    columns = rows.reshape(-1, DIGEST_BYTE_COUNT).T  # the leading bytes of sorted digests repeat
    packed = np.frombuffer(zlib.compress(columns.tobytes(), 9), np.uint8)
    return packed, [entry for entry in entries if entry not in digests]


def unpack_digests(packed: UInt8[np.ndarray, "bytes"]) -> list[str]:
    """Return the digests that `pack_digests` packed. Raise `ValueError` if `packed` is corrupt."""
    decompressor = zlib.decompressobj()
    try:
        content = decompressor.decompress(packed.tobytes(), MAX_COMPRESSION_RATIO * packed.nbytes)
    except zlib.error as error:
        raise ValueError(error) from None
    if not decompressor.eof:
        raise ValueError("the packed digests are truncated or too long")
    rows = np.frombuffer(content, np.uint8).reshape(DIGEST_BYTE_COUNT, -1).T
    return rows.tobytes().hex(" ", DIGEST_BYTE_COUNT).split()
