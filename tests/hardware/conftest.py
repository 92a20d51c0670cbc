from types import SimpleNamespace

import pytest
import torch

from frcnn.hardware import devices


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine to PyTorch's own queries, and returns the list of the GPUs that get work."""
    devices.require_torchvision()  # importing it looks at the functions that are replaced below

    def describe(*, gpus, cuda_build=True, mps=False, gpu_fault=None, gib=6, capability=(6, 1)):
        card = SimpleNamespace(name="NVIDIA GeForce GTX 1060", total_memory=gib * 2**30)
        real_fault = devices.operator_fault
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(devices.shutil, "which", lambda name: None)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: cuda_build)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        touched = []

        def operator_fault(device):
            if device.type == "cpu":
                return real_fault(device)
            touched.append(device.index)
            return gpu_fault

        monkeypatch.setattr(devices, "operator_fault", operator_fault)
        return touched

    return describe
