"""Reads what PyTorch wrote before 1.6, as faster-rcnn.pytorch's checkpoints and many published weights are.

PyTorch 2.16 loads these only with weights_only=False, which runs code from the file. This reader makes tensors and
plain values alone. The file is five pickles, the fourth being the content, and then each storage's length and bytes.
"""

import os
import pickle
from collections import OrderedDict
from typing import Any, BinaryIO

import torch
from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8},
    **{"Byte": torch.uint8, "Bool": torch.bool},
}


def read_unzipped(file: BinaryIO) -> Any:
    """A damaged file can raise nearly anything. One that needs code raises an UnpicklingError that names the GLOBAL."""
    storages: dict[str, Tensor] = {}
    size = file.seek(0, os.SEEK_END)
    file.seek(0)

    def next_pickle() -> Any:
        return _Reader(file, storages, size).load()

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


class _Reader(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, Tensor], size: int) -> None:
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
            return _STORAGES[name[:-7]]
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is neither a tensor nor a plain value")

    def persistent_load(self, note: Any) -> Tensor:
        """A storage, as a flat tensor that is filled later."""
        _kind, dtype, key, _device, length, view = note
        if key not in self._storages:
            self._bytes_left -= length * dtype.itemsize
            if self._bytes_left < 0:
                raise ValueError("its tensors are larger than the file")
            self._storages[key] = torch.zeros(length, dtype=dtype, device="cpu")
        return self._storages[key] if view is None else self._storages[key].narrow(0, *view[1:])
