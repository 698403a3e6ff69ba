"""Keep the reference's output on disk between starts. No fault of that folder fails a start."""

from __future__ import annotations

import contextlib
import hashlib
import io
import logging
import os
import re
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from quantserve.models.blocks.experts.faults import TrueReading
from quantserve.replica.verification.truth import Truth

log = logging.getLogger(__name__)

FOLDER_VARIABLE = "QUANTSERVE_REFERENCE_CACHE"
MOST_BYTES = 1 << 30  # of all entries together

_CHECKSUM_BYTES = 32
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.reference(\.[0-9a-f]{16})?")  # an entry, or one that is being written


def cache_folder() -> Path | None:
    """None if no reference is to be kept."""
    named = os.environ.get(FOLDER_VARIABLE)
    if named == "off":
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "quantserve", "references")
    try:
        return Path(named or default).expanduser()
    except RuntimeError:
        log.info("No reference is kept, since this user has no home folder. Set %s.", FOLDER_VARIABLE)
        return None


@dataclass(frozen=True)
class KeptTruth:
    """One file: a SHA-256 of the key and the rest, then arrays in numpy's zip format."""

    folder: Path
    key: str

    @property
    def path(self) -> Path:
        return self.folder / f"{self.key}.reference"

    def read(self) -> Truth | None:
        try:
            if not self.path.is_file() or self.path.stat().st_size > MOST_BYTES:
                return None
            with self.path.open("rb") as file:
                checksum = file.read(_CHECKSUM_BYTES)
                data = file.read()
            if checksum != self._checksum(data):
                raise ValueError("its checksum is wrong")
            truth = _decode(data)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            log.warning("Ignoring the kept reference %s: %s.", self.path, error)
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)  # the least recently used go first
        return truth

    def write(self, truth: Truth) -> None:
        """Replicas may write at once; each leaves the file whole."""
        data = _encode(truth)
        size = _CHECKSUM_BYTES + len(data)
        if size > MOST_BYTES:
            return
        draft = self.path.with_name(f"{self.path.name}.{os.urandom(8).hex()}")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._evict(MOST_BYTES - size)
            with draft.open("xb") as file:
                file.write(self._checksum(data))
                file.write(data)
            draft.replace(self.path)
        except OSError as error:
            log.info("The reference will be computed again at the next start (%s). Set %s.", error, FOLDER_VARIABLE)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def _checksum(self, data: bytes) -> bytes:
        digest = hashlib.sha256(self.key.encode())
        digest.update(data)
        return digest.digest()

    def _evict(self, room: int) -> None:
        """Leave the most recently used entries that fit in `room` bytes, and any file that is not ours."""
        entries = []
        for path in self.folder.iterdir():
            if _OUR_NAMES.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # another replica removed it
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)


def _encode(truth: Truth) -> bytes:
    arrays = {
        "lengths": np.array([len(rows) for rows in truth.logprobs]),
        "logprobs": np.concatenate(truth.logprobs),
        "layers": np.array(list(truth.experts), int),
    }
    for layer, reading in truth.experts.items():
        arrays |= {f"{layer}.{name}": np.asarray(value) for name, value in vars(reading).items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def _decode(data: bytes) -> Truth:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        experts = {}
        for layer in arrays["layers"].tolist():
            values = {each.name: arrays[f"{layer}.{each.name}"] for each in fields(TrueReading)}
            experts[layer] = TrueReading(input_scale=float(values.pop("input_scale")), **values)
        return Truth(logprobs=np.split(arrays["logprobs"], arrays["lengths"].cumsum()[:-1]), experts=experts)
