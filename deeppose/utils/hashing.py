"""SHA-256 digests of bytes and files, and cache keys."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

CACHE_KEY_LENGTH = 24  # hexadecimal digits


def hash_bytes(*chunks: bytes) -> str:
    """Return the hexadecimal SHA-256 digest of the concatenation of `chunks`."""
    return hash_stream(chunks)


def hash_stream(chunks: Iterable[bytes]) -> str:
    """Like `hash_bytes`, but consume `chunks` lazily, so that they need not fit in memory."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file, without loading it all into memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_cache_key(*parts: object) -> str:
    """Return a key that is safe as a file name and depends only on the `repr` of `parts`.

    Each `repr` must be complete and equal in every process: pass an array as its digest, and a set
    as a sorted list.
    """
    return hash_bytes(ascii(parts).encode())[:CACHE_KEY_LENGTH]
