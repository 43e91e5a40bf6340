"""`--no-copy`, `--update` and `--root`."""

import json
import re

from making import image_folder, read_files


def test_a_pack_in_place_is_described_verified_and_followed(command, tmp_path):
    source, pack = image_folder(tmp_path / "old", 6), tmp_path / "d.fb"
    assert "The index would take" in command("pack", source, pack, "--no-copy", "--dry-run").out
    assert not pack.exists()
    assert re.search(f"of index for .* in {source}", command("pack", source, pack, "--no-copy").out)
    facts = json.loads(command("info", pack, "--json").out)
    assert (facts["root"], facts["root_exists"]) == (str(source), True)
    assert facts["source_bytes"] == sum(map(len, read_files(source).values()))
    assert "is intact" in command("verify", pack).out

    moved = source.rename(tmp_path / "new")
    assert f"{source}, which does not exist" in command("info", pack).out
    assert "--root" in command("verify", pack, status=1).err
    assert f"{moved}\n" in command("info", pack, "--root", moved).out
    assert "is intact" in command("verify", pack, "--root", moved).out
    command("unpack", pack, tmp_path / "out", "--root", moved)
    assert read_files(tmp_path / "out") == read_files(moved)


def test_a_changed_source_is_named_and_updated(command, tmp_path):
    source, pack = image_folder(tmp_path / "photos", 6), tmp_path / "d.fb"
    command("pack", source, pack, "--no-copy")
    (source / "class0/0000.jpg").write_bytes((source / "class1/0001.jpg").read_bytes())
    faults = json.loads(command("verify", pack, "--json", status=1).out)["faults"]
    assert [fault["key"] for fault in faults] == ["class0/0000.jpg"]
    assert "--update" in command("pack", source, pack, status=2).err
    assert "of index" in command("pack", source, pack, "--update").out
    assert "is intact" in command("verify", pack).out
    assert "after 1 update" in command("info", pack).out


def test_flags_that_cannot_take_effect_are_refused(command, folder, tmp_path):
    printed = command("pack", folder, tmp_path / "d.fb", "--no-copy", "--resize", 8, status=2)
    assert "--no-copy" in printed.err
    assert "Leave out --root" in command("info", folder, "--root", folder, status=2).err
    command("pack", folder, tmp_path / "d.fb", "--update", "--dry-run", status=2)
