import numpy as np
import pytest
from making import encoded, picture, write_files

import forebay as fb
from forebay.errors import DataError

IMAGE = encoded(picture(4, 4))


@pytest.fixture
def pack(tmp_path):
    def pack(names, labels=None, **options):
        write_files(tmp_path / "source", dict.fromkeys(names, IMAGE))
        if isinstance(labels, str):
            (tmp_path / "labels.csv").write_bytes(labels.encode())
            labels = tmp_path / "labels.csv"
        return fb.pack(tmp_path / "source", tmp_path / "pack", labels=labels, **options)

    return pack


@pytest.fixture
def listed(pack, tmp_path):
    def listed(names, text):
        (tmp_path / "list.txt").write_bytes(text.encode())
        subset = pack(names).subset(tmp_path / "list.txt")
        return [subset.key(at) for at in range(len(subset))]

    return listed


@pytest.mark.parametrize(
    "other",
    [
        "sea lion.",
        "sea  lion",
        "sea lion!",
        "sea lion'",
        "\uff53ea lion",
        "sea_lion",
        "<b>sea lion</b>",
        "Sea-lion",
        "sea\xa0lion",
        "sea lion\u200b",
    ],
)
def test_a_class_that_is_spelled_two_ways_is_refused(other, pack):
    with pytest.raises(DataError, match=r"line 2: the label .* was 'sea lion' before"):
        pack(["a.jpg", "b.jpg"], f"a.jpg,sea lion\nb.jpg,{other}\n")


def test_classes_keep_their_signs_and_spaces(pack):
    classes = ["A", "A+", "A'", "A-", "sea\xa0lion"]
    text = "".join(f"{n}.jpg,{name}\n" for n, name in enumerate(classes))
    assert pack([f"{n}.jpg" for n in range(5)], text).classes == sorted(classes)


@pytest.mark.parametrize("blank", ["N/A", "NA", "nan", "-"])
def test_a_mark_for_an_empty_cell_is_a_class_only_if_listed(blank, pack):
    text = f"a.jpg,{blank}\nb.jpg,cat\n"
    with pytest.raises(DataError, match=r"line 1: .* a class or a missing label"):
        pack(["a.jpg", "b.jpg"], text)
    assert pack(["a.jpg", "b.jpg"], text, classes=["cat", blank]).labels.tolist() == [1, 0]


def test_na_is_a_class_among_codes(pack):
    assert pack(["a.jpg", "b.jpg"], "a.jpg,NA\nb.jpg,EU\n").classes == ["EU", "NA"]


def test_plus_and_minus_one_need_classes(pack):
    text = "a.jpg,-1\nb.jpg,+1\n"
    with pytest.raises(DataError, match="-1 could be a class or mean no label"):
        pack(["a.jpg", "b.jpg"], text)
    assert pack(["a.jpg", "b.jpg"], text, classes=["0", "1"]).labels.tolist() == [-1, 1]


@pytest.mark.parametrize("form", ["arrays", "pairs"])
def test_an_array_of_plus_and_minus_one_needs_classes(form, tmp_path):
    source = np.zeros((3, 2)), np.array([1, -1, 1])
    source = source if form == "arrays" else list(zip(*source, strict=True))
    with pytest.raises(DataError, match="-1 could be a class or mean no label"):
        fb.pack(source, tmp_path / "pack")
    data = fb.pack(source, tmp_path / "pack", classes=["-1", "1"])
    assert [y for _, y in data] == data.labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize("classes", [["-1", "1"], ["-1", "+1"], ["01", "00"]])
def test_classes_may_be_named_as_numbers_are_written(classes, pack):
    text = f"a.jpg,{classes[0]}\nb.jpg,{classes[1]}\n"
    assert pack(["a.jpg", "b.jpg"], text, classes=classes).labels.tolist() == [0, 1]


def test_a_mapping_gives_a_sample_one_label(pack):
    with pytest.raises(DataError, match=r"a\.jpg both 'x' and, as 'A', 'y'"):
        pack(["a.jpg"], {"a": "x", "A": "y"})
    assert pack(["a.jpg"], {"a.jpg": "x", "A.jpg": "y"}).classes == ["x"]


@pytest.mark.parametrize(("stored", "typed"), [("e\u0301", "\xe9"), ("\xe9", "e\u0301")])
def test_an_accent_matches_however_it_is_stored(stored, typed, pack, tmp_path):
    data = pack([f"{stored}.jpg"], f"{typed}.jpg,x\n")
    assert data.classes == ["x"]
    assert len(data.subset(tmp_path / "labels.csv")) == len(data.subset([typed])) == 1


@pytest.mark.parametrize(
    "text",
    [
        "img 1\nb 2",
        "img.jpg cat\nb.jpg",
        "img,sea lion\nb",
        "img.jpg masks/img.png\nb",
        "img.jpg # like b.jpg\nb",
    ],
)
def test_what_follows_a_key_is_passed_over(text, listed):
    assert listed(["b.jpg", "img.jpg"], text) == ["img.jpg", "b.jpg"]


@pytest.mark.parametrize(
    "line",
    [
        "img (2).jpg",
        "img (2)",
        "img - Copy",
        "img 2.jpg 7",
        "img, the second.jpg",
        "img old/1",
        "img 2\nb",
        "img.jpg,b.jpg",
        "image,label\nb.jpg,1",
    ],
)
def test_a_line_is_not_taken_for_the_sample_that_it_starts_like(line, listed):
    with pytest.raises(DataError, match="line 1"):
        listed(["b.jpg", "image.jpg", "img.jpg"], line)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " "])
def test_label_files_and_list_files_read_quoted_keys_alike(separator, pack, tmp_path):
    names = ['5" nail, bent.jpg', "b.jpg"]
    data = pack(names, f'"5"" nail, bent.jpg"{separator}nail\r\n"b.jpg"{separator}"a bolt"\r\n')
    assert [data.classes[label] for label in data.labels] == ["nail", "a bolt"]
    subset = data.subset(tmp_path / "labels.csv")
    assert [subset.key(at) for at in range(len(subset))] == names


@pytest.mark.parametrize("ending", ["avi", "mpg", "m4v", "WMV"])
def test_a_list_may_give_a_key_any_videos_ending(ending, listed):
    assert listed(["a.jpg", "b.jpg"], f"b.{ending} 3") == ["b.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "Spring survey,\n,\nfile,label\nb 2.jpg,x\na.jpg,y\n",
        "label,file\nx,b 2.jpg\ny,a.jpg\n",
        "x;b 2.jpg\ny;a.jpg\n",
        ',photo,kind\n0,"b 2.jpg",x\n1,a.jpg,y\n',
    ],
)
def test_a_list_may_have_titles_or_its_keys_in_a_later_column(text, listed):
    assert listed(["a.jpg", "b 2.jpg", "c.jpg"], text) == ["b 2.jpg", "a.jpg"]


@pytest.mark.parametrize("text", ["x,gone.jpg\ny,a.jpg", "label,file\nx,gone\ny,a", "my a.jpg"])
def test_a_missing_sample_is_not_taken_for_a_title(text, listed):
    with pytest.raises(DataError, match="1 line that name"):
        listed(["a.jpg"], text)


@pytest.mark.parametrize(("text", "message"), [("# none yet\n", "no samples"), ("", "is empty")])
def test_an_empty_list_is_called_so(text, message, listed):
    with pytest.raises(DataError, match=message):
        listed(["a.jpg"], text)
