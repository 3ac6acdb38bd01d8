"""What is kept on disk for one device and driver. It can all be remade, so faults cost time."""

from __future__ import annotations

import hashlib
import logging

from vk_sdpa.bounded import Bounded
from vk_sdpa.files import cache_folder, write_atomically
from vk_sdpa.planning.job import shader_digest

MAX_FILE_BYTES = 64 << 20
MAX_KNOWN_FILES, MAX_KNOWN_BYTES = 4096, 32  # a verdict is that small, and every plan reads some
DIGEST_BYTES = hashlib.sha256().digest_size

log = logging.getLogger("vk_sdpa")


class DiskCache:
    def __init__(self, identity: str) -> None:
        digest = hashlib.sha256(f"{identity} {shader_digest()}".encode()).hexdigest()
        self._folder = cache_folder() / digest[:16]
        # Small and missing files are remembered, so a verdict holds where the folder is read-only.
        self._known: Bounded[str, bytes] = Bounded(MAX_KNOWN_FILES)

    def read(self, name: str) -> bytes:
        """Nothing if the file is missing, or has damage that could crash a driver."""
        if name in self._known:
            return self._known[name]
        try:
            stored = (self._folder / name).read_bytes()
        except OSError:
            return self._remember(name, b"")
        digest, data = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
        return self._remember(name, data) if hashlib.sha256(data).digest() == digest else b""

    def write(self, name: str, data: bytes) -> None:
        if len(data) > MAX_FILE_BYTES:
            data = b""
        self._remember(name, data)
        try:
            write_atomically(self._folder / name, hashlib.sha256(data).digest() + data)
        except OSError as error:
            log.info("could not keep %s for the next run: %s", name, error)

    def _remember(self, name: str, data: bytes) -> bytes:
        if len(data) <= MAX_KNOWN_BYTES:
            self._known[name] = data
        return data
