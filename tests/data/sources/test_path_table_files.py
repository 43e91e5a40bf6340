"""Tables that name files other than pictures, and folders with a Hugging Face metadata file."""

import json
import shutil

import numpy as np
import pytest
from making import encoded, picture, pillow, write_files

import forebay as fb
from forebay.errors import UsageError

IMAGES = {"a.jpg": encoded(picture(4, 6, 1)), "b.jpg": encoded(picture(4, 6, 2))}


def test_sounds_arrays_and_texts_are_read_from_their_files(tmp_path):
    table = b"clip,embedding,words,kind\na.wav,a.npy,a.txt,owl\n"
    write_files(tmp_path, {"a.wav": b"RIFF1234", "a.txt": b"hoot", "t.csv": table})
    np.save(tmp_path / "a.npy", np.arange(3))
    fields = {"path": "clip", "audio": "clip", "vector": "embedding", "text": "words"}
    sample = fb.pack(tmp_path / "t.csv", tmp_path / "pack", fields=fields)[0]
    assert sample.pop("vector").tolist() == [0, 1, 2]
    assert sample == {"path": "a.wav", "audio": b"RIFF1234", "text": "hoot"}


def test_paths_are_not_packed_as_a_tables_only_feature(tmp_path):
    (tmp_path / "t.csv").write_text("clip,kind\na.wav,owl\nb.wav,kite\n")
    with pytest.raises(UsageError, match=r"(?s)names of audio files.*root="):
        fb.pack(tmp_path / "t.csv", tmp_path / "pack", target="kind")


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
def test_a_folder_with_metadata_keeps_every_column(name, zipped, tmp_path):
    rows = [
        {"file_name": "b.jpg", "text": "7", "label": "owl", "tags": [1, 2]},
        {"file_name": "a.jpg", "text": "a kite", "label": "kite", "tags": []},
    ]
    text = 'file_name,text,label,tags\nb.jpg,7,owl,"[1, 2]"\na.jpg,a kite,kite,[]\n'
    text = text if name.endswith("csv") else "\n".join(map(json.dumps, rows))
    write_files(source := tmp_path / "birds", IMAGES | {name: text.encode()})
    source = shutil.make_archive(str(source), "zip", source) if zipped else source
    data = fb.pack(source, tmp_path / "pack")
    first = data[0]
    np.testing.assert_array_equal(first.pop("image"), pillow(IMAGES["b.jpg"]))
    assert first == {"text": "7", "label": 1, "tags": "[1, 2]"}
    assert data.classes == ["kite", "owl"]
    pairs = fb.pack(tmp_path / "birds", tmp_path / "pairs", target="label")
    assert pairs.labels.tolist() == [1, 0]


def test_class_folders_with_metadata_keep_their_classes(tmp_path):
    table = b"file_name,text\nowl/a.wav,hoot\nkite/b.wav,mew\n"
    write_files(tmp_path / "calls", {"owl/a.wav": b"1", "kite/b.wav": b"2", "metadata.csv": table})
    data = fb.pack(tmp_path / "calls", tmp_path / "pack")
    assert data[0] == {"audio": b"1", "text": "hoot", "label": 1}
    assert data.classes == ["kite", "owl"]


def test_an_id_may_lack_the_extension_of_its_sound(tmp_path):
    write_files(tmp_path, {"calls/c1.ogg": b"1", "t.csv": b"id,kind\nc1,owl\n"})
    data = fb.pack(tmp_path / "t.csv", tmp_path / "pack", root=tmp_path / "calls", target="kind")
    assert data[0] == (b"1", 0)
