import errno
import os
import shutil

import numpy as np
import pytest
import torch

from frcnn.model.feature_store import FeatureStore
from frcnn.model.vit import ViT

ENTRY = 4 * 4 * 192 * 2 + 1024  # bytes, with room for the file's own


def picture(number):
    return torch.randint(256, (3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(number))


@pytest.fixture
def opened(tmp_path):
    def open_store(entries=100, seed=0, cell=16):
        torch.manual_seed(seed)
        vit = ViT("test_vit", cell=cell, tuned=True)
        vit.feature_cache = FeatureStore(tmp_path / "store", limit=entries * ENTRY, vit=vit)
        return vit

    return open_store


def stored(vit):
    return sorted(vit.feature_cache.folder.iterdir())


def test_another_process_reads_what_was_computed(opened):
    first, second = opened(), opened()
    assert torch.equal(first(picture(0)), second(picture(0)))
    assert (first.feature_cache.computed, second.feature_cache.computed) == (1, 0)


def test_other_pixels_weights_or_sizes_are_other_entries(opened):
    vit, changed = opened(), picture(0)
    changed[1, 5, 5] ^= 1
    for network, image in [(vit, picture(0)), (vit, changed), (opened(seed=1), picture(0)), (opened(cell=32), changed)]:
        network(image)
    vit(picture(0).reshape(3, 32, 128))
    assert len(stored(vit)) == 5


def test_a_damaged_entry_is_computed_again(opened):
    vit = opened()
    expected = vit(picture(0))
    (file,) = stored(vit)
    whole = file.read_bytes()
    places = [*range(0, 200, 3), len(whole) // 2, *range(len(whole) - 100, len(whole), 3)]
    flipped = [whole[:place] + bytes([whole[place] ^ 0x21]) + whole[place + 1 :] for place in places]
    for damaged in [b"", whole[:100], whole[:-1], bytes(len(whole)), *flipped]:
        file.write_bytes(damaged)
        assert torch.equal(vit(picture(0)), expected)


def test_what_was_used_longest_ago_is_evicted_and_nothing_else(opened):
    earlier = opened(entries=3)
    for number in range(3):
        earlier(picture(number))
    (notes := earlier.feature_cache.folder / "notes.txt").write_text("mine")
    for file in stored(earlier):
        os.utime(file, (1, 1))
    vit = opened(entries=3)
    for number in (0, 3, 4, 0, 3, 4):
        vit(picture(number))
    assert vit.feature_cache.computed == 2
    assert len(stored(vit)) == 4
    assert notes.read_text() == "mine"


def test_past_its_limit_it_keeps_what_it_has_and_says_so_once(opened, capsys):
    vit = opened(entries=3)
    for number in 2 * [*range(5)]:
        vit(picture(number))
    assert vit.feature_cache.computed == 5 + 2
    assert sum(file.stat().st_size for file in stored(vit)) <= 3 * ENTRY
    assert "".join(capsys.readouterr()).count("size limit") == 1


def test_a_full_disk_leaves_no_part_of_an_entry(opened, monkeypatch, capsys):
    def fill(file, **_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    vit = opened()
    monkeypatch.setattr(np, "savez", fill)
    assert vit(picture(0)).shape == (4, 4, 192)
    assert stored(vit) == []
    assert "No space left" in "".join(capsys.readouterr())


def test_it_leaves_room_for_checkpoints(opened, monkeypatch, tmp_path):
    vit, usage = opened(), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**9))
    vit(picture(0))
    assert stored(vit) == []
