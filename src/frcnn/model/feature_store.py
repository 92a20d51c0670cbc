"""Frozen features on disk, so that each picture passes through the frozen network once.

Only a speed-up: an entry that is missing, damaged or cannot be written is computed. Processes share the folder without
a lock, since an entry appears by a rename and its name fixes its content.
"""

import hashlib
import io
import os
import re
import shutil
import time
import uuid
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from frcnn import terminal
from frcnn.model.vit import ViT

_OWN_FILE = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32})?\.frcnn-features")  # an entry, or one being written
_KEPT_FREE = 2 * 10**9  # bytes of the disk that are left for checkpoints
_SURVEYS = 50  # others write here too, so the folder is measured again after each such part of the limit


class FeatureStore:
    def __init__(self, folder: Path, *, limit: int, vit: ViT) -> None:
        self.folder, self._limit, self._vit = folder, limit, vit
        self.computed, self.seconds_computing = 0, 0.0
        self.is_full = False
        self._network: bytes | None = None
        self._opened = time.time()
        self._allowance = 0  # bytes that may be written before the next survey

    def __call__(self, picture: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        precision = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = repr((picture.shape, picture.dtype, precision)).encode() + picture.contiguous().numpy().tobytes()
        return self.fetch(key, lambda: compute(picture))

    def fetch(self, key: bytes, compute: Callable[[], Tensor]) -> Tensor:
        """`key` has all that decides the result, but for the network."""
        path = self._path(key)
        with suppress(Exception):  # a damaged zip file can raise nearly anything
            with zipfile.ZipFile(path) as entry:  # read whole, which verifies its checksum
                tokens = torch.from_numpy(np.load(io.BytesIO(entry.read("tokens.npy"))))
            with suppress(OSError):
                os.utime(path)
            return tokens
        started = time.perf_counter()
        tokens = compute()
        self._keep(path, tokens)
        self.computed += 1
        self.seconds_computing += time.perf_counter() - started
        return tokens

    def _path(self, key: bytes) -> Path:
        if self._network is None:  # not sooner: a resumed run's weights come late
            self._network = _digest(self._vit)
        return self.folder / f"{hashlib.sha256(self._network + key).hexdigest()[:32]}.frcnn-features"

    def _keep(self, path: Path, tokens: Tensor) -> None:
        if self.is_full:
            return
        partial = path.with_stem(f"{path.stem}.{uuid.uuid4().hex}")
        try:
            self._make_room(tokens.nbytes + 1024)
            with partial.open("wb") as file:
                np.savez(file, tokens=tokens.numpy())
            partial.replace(path)
        except OSError as error:
            self.is_full = True
            terminal.warn(
                f"no more features are stored in {self.folder}: {error.strerror or error}. The rest are computed at "
                "each use, which is slower and gives the same result. See cache.dir and cache.max_gb."
            )
        finally:
            with suppress(OSError):
                partial.unlink()

    def _make_room(self, size: int) -> None:
        """Evict what was used longest ago, but nothing that this run uses: in shuffled epochs that gains nothing."""
        if size > self._allowance:
            self.folder.mkdir(parents=True, exist_ok=True)
            entries = self._entries()
            by_limit = self._limit - sum(bytes_ for _, bytes_, _ in entries)
            by_disk = shutil.disk_usage(self.folder).free - _KEPT_FREE
            room, wanted = min(by_limit, by_disk), max(size, self._limit // _SURVEYS)
            for used, bytes_, path in entries:
                if room >= wanted or used >= self._opened:
                    break
                path.unlink(missing_ok=True)
                room += bytes_
            if room < size:
                raise OSError("it is at its size limit" if by_limit < by_disk else "its disk is nearly full")
            self._allowance = min(room // 2, wanted)
        self._allowance -= size

    def _entries(self) -> list[tuple[float, int, Path]]:
        entries = []
        for path in self.folder.iterdir():
            if _OWN_FILE.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    entries.append((status.st_mtime, status.st_size, path))
        return sorted(entries)


def _digest(vit: ViT) -> bytes:
    """Of all that decides a token's last bit."""
    arithmetic = str(torch.__version__), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    digest = hashlib.sha256(repr((vit.name, vit.cell, vit.kept, vit.tuned, arithmetic)).encode())
    for tensor in vit.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.digest()
