"""Every way of giving a column of classes judges two spellings alike."""

import pyarrow as pa
import pyarrow.parquet
import pytest
from making import encoded, picture, write_files

import forebay as fb
from forebay.errors import DataError

IMAGE = encoded(picture(4, 4))


@pytest.fixture(params=["labels", "root", "table", "parquet"])
def classes_of(request, tmp_path):
    def classes_of(*names):
        labels, images, table = names * 2, tmp_path / "images", tmp_path / "table.csv"
        files = [f"{at}.jpg" for at in range(len(labels))]
        write_files(images, dict.fromkeys(files, IMAGE))
        first = [f"{at}.5" for at in range(len(labels))] if request.param == "table" else files
        rows = [f"{cell},{label}\n" for cell, label in zip(first, labels, strict=True)]
        table.write_text("".join(["file,label\n", *rows]), "utf-8")
        if request.param == "labels":
            return fb.pack(images, tmp_path / "pack", labels=table).classes
        if request.param == "parquet":
            columns = {"image": [{"bytes": IMAGE, "path": name} for name in files], "label": labels}
            pa.parquet.write_table(pa.table(columns), table := tmp_path / "table.parquet")
        options = {"root": images} if request.param == "root" else {}
        return fb.pack(table, tmp_path / "pack", target="label", **options).classes

    return classes_of


@pytest.mark.parametrize(
    "names",
    [
        ("tabby", "Tabby."),
        ("grade 2", "grade_2"),
        ("fox", "\uff46\uff4f\uff58"),
        ("\u30cd\u30b3", "\uff88\uff7a"),
        ("fox", "<i>fox</i>"),
        ("fox", "'fox'"),
    ],
)
def test_two_spellings_of_one_class_are_refused(names, classes_of):
    with pytest.raises(DataError, match="Spell each class one way"):
        classes_of(*names)


def test_letters_signs_and_superscripts_tell_classes_apart(classes_of):
    names = ["b", "B", "B+", "B-", "C", "C++", "m2", "m\xb2", "_", "+"]
    assert sorted(classes_of(*names)) == sorted(names)
