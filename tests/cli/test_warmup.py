import os

import pytest

import forebay as fb
from forebay import transforms as T
from forebay._system.addresses import address_of
from forebay.cli.warmup_jobs import JOBS


def test_after_warmup_a_common_recipe_needs_no_other_kernel(command, packed):
    address_of.cache_clear()
    assert "images: ready" in command("warmup", "images").out
    known = address_of.cache_info().currsize
    recipe = [T.RandomResizedCrop(24), T.TrivialAugmentWide(interpolation="bilinear"), T.ToTensor()]
    with fb.Loader(packed, 32, shuffle=True, transform=[*recipe, T.RandomErasing()]) as loader:
        assert sum(len(y) for _, y in loader) == len(packed)
    assert address_of.cache_info().currsize == known


@pytest.mark.long
@pytest.mark.parametrize("part", [part for part in JOBS if part != "images"])
def test_each_part_runs_quietly(part, command):
    printed = command("warmup", part)
    assert (printed.out.partition(":")[0], printed.err) == (part, "")


def test_an_unknown_part_is_refused_with_the_known_ones(command):
    assert "'tables'" in command("warmup", "text", "tabels", status=2).err


def test_warmup_fails_if_nothing_could_be_kept(command, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "NUMBA_CACHE_DIR" in command("warmup", status=1).err
