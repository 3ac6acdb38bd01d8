"""The tuning file: the configs that `vk-sdpa tune` found faster than the table's."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from vk_sdpa.cases import Case
from vk_sdpa.errors import ArgumentError, PerformanceWarning
from vk_sdpa.files import write_atomically
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.numbers import power_of_two
from vk_sdpa.planning.problem import Problem, key_bucket
from vk_sdpa.planning.records import Criteria, Record
from vk_sdpa.planning.view import I8

if TYPE_CHECKING:
    from vk_sdpa.device.device import Device

VERSION = 1
MAX_FILE_BYTES = 16 << 20
LOCK_SECONDS = 30

Records = dict[tuple[str, Case], Record]  # by device identity and bucket


def location() -> Path:
    named = os.environ.get("VK_SDPA_TUNING")
    return Path(named).expanduser() if named else _default_location()


@cache  # every new shape asks
def _default_location() -> Path:
    return platformdirs.user_config_path("vk_sdpa") / "tuning.json"


def bucket(case: Case) -> Case:
    """The case that stands for all those which share its entry."""
    return replace(
        case,
        batch=power_of_two(case.batch),
        q_len=power_of_two(case.q_len),
        kv_len=key_bucket(case.kv_len),
        causal=case.causal and case.q_len > 1,  # one query sees every key either way
    )


def lookup(device: Device, problem: Problem) -> Record | None:
    """Selection checks the record as it does a row of the table."""
    path = location()
    try:
        status = path.stat()
    except OSError:
        return None
    records = _records_or_warning(path, status.st_ino, status.st_mtime_ns, status.st_size)
    if not records or problem.k_dtype != problem.v_dtype:
        return None
    case = Case(
        problem.batch,
        problem.q_heads,
        problem.kv_heads,
        problem.q_len,
        problem.kv_len,
        problem.head_dim,
        problem.value_dim,
        causal=problem.right == 0,
        dtype=problem.q_dtype,
        kv_dtype=I8 if problem.quantized else problem.k_dtype,
    )
    return records.get((device.identity, bucket(case)))


def require_usable() -> None:
    """Raises now what `save` would raise only after the measuring."""
    with _lock() as path:
        _read(path)


def save(device: Device, case: Case, entry: Mapping[str, Any] | None) -> None:
    """Replaces the entry of this case's bucket, or with None removes it. All else is kept."""
    key = bucket(case)
    with _lock() as path:
        document, _ = _read(path)
        before = document["devices"].get(device.identity, {})
        entries = {shape: old for shape, old in before.items() if bucket(Case.parse(shape)) != key}
        if entry:
            entries[str(key)] = entry
        if entries != before:
            document["devices"][device.identity] = entries
            text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
            write_atomically(path, text.encode())
    device.plans.clear()


@contextmanager
def _lock() -> Iterator[Path]:
    """Only writers take turns: a reader always finds a whole file."""
    from filelock import FileLock  # slow to import, and calls only read

    path = location().resolve()  # a link must stay a link
    with FileLock(f"{path}.lock", timeout=LOCK_SECONDS):
        yield path


@lru_cache(1)
def _records_or_warning(path: Path, *stamp: int) -> Records:
    """The stamp changes with the file, so each version of it is read, or warned of, once."""
    try:
        return _read(path)[1]
    except ArgumentError as error:
        warnings.warn(f"{error} Until then it is ignored.", PerformanceWarning, stacklevel=2)
        return {}


def _read(path: Path) -> tuple[dict[str, Any], Records]:
    try:
        stored = b""
        if path.exists():
            with path.open("rb") as file:
                stored = file.read(MAX_FILE_BYTES + 1)
        _expect(len(stored) <= MAX_FILE_BYTES, f"it is over {MAX_FILE_BYTES >> 20} MiB")
        document = json.loads(stored) if stored.strip() else {"version": VERSION, "devices": {}}
        return document, _records(document, path)
    except (OSError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"the tuning file {path} cannot be used: {str(error).rstrip('.')}. It is left as it "
            "is; mend it, move it away, or name another in VK_SDPA_TUNING."
        ) from error


def _records(document: Any, path: Path) -> Records:
    _expect(isinstance(document, dict) and "version" in document, 'it has no "version"')
    _expect(
        document["version"] == VERSION,
        f"its format is version {document['version']!r}, and this vk_sdpa reads version {VERSION}",
    )
    _expect(isinstance(document.get("devices"), dict), 'it has no object "devices"')
    records = {}
    for identity, entries in document["devices"].items():
        _expect(isinstance(entries, dict), f"the entries of {identity!r} are not an object")
        for shape, entry in entries.items():
            config = entry.get("config") if isinstance(entry, dict) else None
            _expect(isinstance(config, str), f'the entry {shape!r} has no "config" text')
            evidence = f"measured by `vk-sdpa tune`, entry {shape} of {path}"
            record = Record("tuned", Criteria(), Config.parse(str(config)), evidence)
            records[identity, bucket(Case.parse(shape))] = record
    return records


def _expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
