"""Reading any PyTorch file without running code from it. PyTorch is imported late, since listing runs needs none."""

import os
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from frcnn.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
}


class DamagedCheckpoint(UserError):
    """The file is cut short, corrupt, or was never written by PyTorch."""


def read_tensor_file(path: Path) -> Any:
    """Load any PyTorch file onto the CPU without running code from it."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115 (failing to open and failing to parse are told apart)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.\nGive the path of a checkpoint file.") from None
    with file, warnings.catch_warnings(action="ignore"):
        try:
            _verify_checksums(file)
            return _load(file)
        except MemoryError:
            raise
        except Exception as error:  # a damaged file can make the unpickler raise nearly anything
            needed = re.search(r"GLOBAL (\w+\.[\w.]+)", str(error))
            if needed and isinstance(error, pickle.UnpicklingError):
                raise UserError(
                    f"{path} is refused: it holds a Python object ({needed[1]}), and loading that could run code.\n"
                    "Only files that load with weights_only=True are read. Save it again with tensors and plain values."
                ) from None
            raise DamagedCheckpoint(
                f"{path} is damaged or is not a checkpoint.\nCopy or download it again, or use another checkpoint."
            ) from None


def peek(path: Path) -> dict[str, Any]:
    """The entries of any PyTorch file, unchecked; empty if it is none. Its tensors are mapped, not read."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            if zipfile.is_zipfile(path):
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            else:
                content = _load(file)
    except Exception:  # a damaged file can make the unpickler raise nearly anything
        return {}
    return content if isinstance(content, dict) else {}


def _load(file: BinaryIO) -> Any:
    import torch

    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        if zipfile.is_zipfile(file):
            raise
        return _read_unzipped(file)


def _verify_checksums(file: BinaryIO) -> None:
    """PyTorch writes a checksum for each tensor but would load flipped bits without a word."""
    if file.read(2) == b"PK":
        with zipfile.ZipFile(file) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
                raise zipfile.BadZipFile(name)
    file.seek(0)


def _read_unzipped(file: BinaryIO) -> Any:
    """What PyTorch wrote before 1.6, and from 2.16 loads only by running code: faster-rcnn.pytorch's files, and others.

    Such a file is five pickles, the fourth being the content, and then each storage's length and bytes.
    """
    import torch

    storages: dict[str, Tensor] = {}
    size = file.seek(0, os.SEEK_END)
    file.seek(0)

    def next_pickle() -> Any:
        return _UnzippedReader(file, storages, size).load()

    if next_pickle() != _MAGIC:
        raise ValueError("PyTorch has not written this file")
    _version, _system, content, keys = (next_pickle() for _ in range(4))
    if sorted(keys) != sorted(storages):
        raise ValueError("its storages are not those of its tensors")
    for storage in map(storages.__getitem__, keys):
        length, data = int.from_bytes(file.read(8), "little"), storage.view(torch.uint8).numpy()
        if length != len(storage) or file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise ValueError("a storage is cut short")
    return content


class _UnzippedReader(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, "Tensor"], size: int) -> None:
        super().__init__(file, encoding="utf-8")  # of Python 2's strings
        self._storages, self._bytes_left = storages, size

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, stride, *_: storage.as_strided(  # which keeps within the storage
                shape, stride, storage.storage_offset() + offset
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.cuda") and name.endswith("Storage") and name[:-7] in _STORAGES:
            return name[:-7]
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is neither a tensor nor a plain value")

    def persistent_load(self, note: Any) -> "Tensor":
        """A storage, as a flat tensor that is filled later."""
        import torch

        _kind, storage, key, _device, length, view = note
        dtype = getattr(torch, _STORAGES[storage])
        if key not in self._storages:
            self._bytes_left -= length * dtype.itemsize
            if self._bytes_left < 0:
                raise ValueError("its tensors are larger than the file")
            self._storages[key] = torch.zeros(length, dtype=dtype, device="cpu")
        return self._storages[key] if view is None else self._storages[key].narrow(0, *view[1:])
