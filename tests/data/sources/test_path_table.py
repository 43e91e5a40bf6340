import functools
import http.server
import pickle
import threading
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest
from making import encoded, picture, pillow, write_files

import forebay as fb
from forebay.data.codecs.record import Record
from forebay.data.sources.catalogue import choose_source
from forebay.data.sources.options import Options
from forebay.data.sources.path_table.finder import hint_if_paths
from forebay.data.tables.table import Table
from forebay.errors import DataError, ForebayWarning, UsageError

CAFE = unicodedata.normalize("NFD", "sub/Café.png")
NAMES = ["007.png", "7.png", CAFE, "1.png", "0.png"]
FILES = {name: encoded(picture(8, 9, seed), "PNG") for seed, name in enumerate(NAMES)}


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_files(tmp_path / "images", FILES | {"7.xml": b"<a/>"})


def table(text):
    with open("t.csv", "w", encoding="utf-8", newline="") as file:
        file.write(text)
    return "t.csv"


def pack(text, dest="d.fb", root="images", **options):
    return fb.pack(table(text) if isinstance(text, str) else text, dest, root=root, **options)


def listing(text, *target, **options):
    """What would be packed, without the time that writing takes."""
    return choose_source(
        table(text), Options(root="images", target=target or None, **options)
    ).listing


def check(data, names, labels):
    assert [data.classes[y] for _, y in data] == labels
    for (x, _), name in zip(data, names, strict=True):
        np.testing.assert_array_equal(x, pillow(FILES[name]))


def test_ids_in_the_order_of_the_rows():
    data = pack("id,fold,breed\n7,0,pug\n007,1,akita\n0,0,pug\n1,1,NULL dog\n", target="breed")
    check(data, ["7.png", "007.png", "0.png", "1.png"], ["pug", "akita", "pug", "NULL dog"])


@pytest.mark.parametrize(
    "cell",
    [
        "sub\\Café.png",
        "./sub//café.PNG",
        "SUB/Café",
        "images/sub/Café.png",
        "../images/sub/Café.png",
        "{root}/sub/Café.png",
    ],
)
def test_spellings_of_a_path(images, cell):
    text = f"\ufeffpath;label\r\n{cell.format(root=images)};a\r\n7.png;b\r\n"
    assert list(listing(text, "label").keys) == [CAFE, "7.png"]


@pytest.mark.parametrize("cell", ["../x.png", "sub/../../x.png", "{above}/x.png", "C:\\d\\x.png"])
def test_paths_that_lead_out_are_refused(tmp_path, cell):
    write_files(tmp_path, {"x.png": FILES["7.png"]})
    with pytest.raises(DataError, match=r"line 3: .* leads out of images"):
        pack(f"p,y\n7,a\n{cell.format(above=tmp_path)},b\n", target="y", on_error="skip")


def test_frames_parquet_and_zips(images):
    frame = pd.DataFrame(
        {"f": [images / "7.png", images / "0.png"], "y": ["b", "a"], "l": [[1], []]}
    )
    wanted = ["7.png", "0.png"], ["b", "a"]
    check(pack(frame, "a.fb", target="y"), *wanted)
    frame["f"] = ["7.png", "0.png"]
    frame.to_parquet("t.parquet")
    check(fb.pack("t.parquet", "b.fb", root="images", target="y"), *wanted)
    with zipfile.ZipFile("k.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.tsv", frame[["f", "y"]].to_csv(sep="\t"))
        for name, data in FILES.items():
            archive.writestr(f"train/{name}", data)
    check(fb.pack("k.zip/train.tsv", "c.fb", root="k.zip/train", target="y"), *wanted)


def test_urls(tmp_path):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    pytest.importorskip("aiohttp")
    table("path,y\nimages\\7.png,b\nimages/gone.png,a\nimages/0.png,a\n")
    handler = functools.partial(Quiet, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            with pytest.warns(ForebayWarning):
                data = fb.pack(f"{url}/t.csv", "d.fb", root=url, target="y", on_error="skip")
        finally:
            server.shutdown()
    check(data, ["7.png", "0.png"], ["b", "a"])


def test_targets():
    data = pack("p,a,b,c\n7,1,0.5,True\n007,0,-2,False\n", target=["c", "a", "b"])
    assert data.classes == ["c", "a", "b"]
    assert data[0][1].dtype == np.float32
    assert next(iter(fb.Loader(data, 2)))[1].tolist() == [[1, 1, 0.5], [0, 0, -2]]
    data = pack("p;score\n7;2,5\n007;3\n", "e.fb", target="score")
    assert [(y, y.dtype) for _, y in data] == [(2.5, np.float32), (3, np.float32)]
    assert listing("p,y\n7,2.0\n007,-1\n", "y").labels.tolist() == [2, -1]
    assert listing("p,y\n7,10\n007,A\n", "y", classes=["A", "10"]).labels.tolist() == [1, 0]


@pytest.mark.parametrize("header", ["", "image\n"])
def test_paths_alone(header):
    found = listing(f"{header}7.png\n\n0.png\n")
    assert (list(found.keys), found.labels.tolist()) == (["7.png", "0.png"], [-1, -1])


def test_fields():
    text = 'p,m,t,b,n,code\nimages/7.png,images/0,"a, b",pug,3,01\nimages/1,images/007,,ox,4,2\n'
    fields = {"image": "p", "mask": "m", "caption": "t", "label": "b", "n": "n", "code": "code"}
    first, second = fb.pack(table(text), "d.fb", fields=fields)
    np.testing.assert_array_equal(first.pop("image"), pillow(FILES["7.png"]))
    np.testing.assert_array_equal(first.pop("mask"), pillow(FILES["0.png"]))
    assert first == {"caption": "a, b", "label": 1, "n": 3, "code": "01"}
    assert (second["caption"], second["label"]) == ("", 0)


def test_a_missing_file_is_a_bad_sample():
    text = "p,y\n7,a\n8,b\n0,b\n"
    with pytest.raises(DataError, match=r"8 \(t.csv, line 3\) does not exist"):
        pack(text, target="y")
    with pytest.warns(ForebayWarning):
        check(pack(text, target="y", on_error="skip"), ["7.png", "0.png"], ["a", "b"])


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("p,q,y\n7.png,0.png,a\n1.png,007.png,b\n", ["y"], 'p, q each name .*\n.*"image": "p"'),
        ("p,y\n7,a\n0,b\n7.png,c\n", ["y"], "line 4: 7.png has another target in t.csv, line 2"),
        ("p,y\n7,Pug\n0,pug\n", ["y"], "line 3: the label 'pug' was 'Pug'"),
        ("p,y\n7,a\n0,\n", ["y"], "line 3, column y: '' leaves the target empty"),
        ("p,y\n7,1\n0,NA\n", ["y"], "line 3, column y: 'NA' leaves the target empty"),
        ("p,y\n7,0.5\n0,1.5\n1,o.5\n", ["y"], "line 4, .* mixes names and numbers"),
        ("p,y\n7,3\n0,-5\n", ["y"], "line 3, .* is not a class number"),
        ("p,a,b\n7,1,0\n0,1,x\n", ["a", "b"], "line 3, column b: 'x' is not a number"),
        ("path,kind\n7.png,a\n0.png,b\n", [], "target='kind'"),
        ("p,y\n7,a\n", ["z"], "no column 'z'"),
        ("p,y\nx.png,a\n", ["y"], "names no files in images: p has 'x.png'.* holds sub/, 0.png"),
        ("7.png,a\n" + "0.png,b\n" * 8, [2], "looks like a header, but '7.png' is a file"),
    ],
)
def test_what_is_unclear_is_refused(text, target, message):
    with pytest.raises((DataError, UsageError), match=message):
        listing(text, *target)


def test_an_id_of_two_files_is_refused(images):
    write_files(images, {"7.jpg": b""})
    with pytest.raises(DataError, match=r"line 3: '7' could be any of 7\.jpg, 7\.png"):
        listing("p,y\n0,a\n7,b\n", "y")


def test_tags_do_not_silently_become_classes():
    with pytest.raises(DataError, match="'clear road' looks like several tags"):
        listing("p,y\n7,clear\n0,clear road\n1,road\n", "y")
    listing("p,y\n7,golden retriever\n0,labrador retriever\n1,pug\n", "y")
    with pytest.raises(DataError, match="several tags"):
        listing("p,y\n7,sea lion|ice\n0,ice|gull\n1,gull\n", "y")
    cards = [f"7,{rank} of {suit}\n" for rank in ("ace", "two", "ten") for suit in "ABC"]
    with pytest.raises(DataError, match="has another target"):
        listing("p,y\n" + "".join(cards), "y")


def test_a_slip_among_numbers_is_named():
    with pytest.raises(DataError, match="line 3, column w: '#DIV/0!' is not a number"):
        listing("p,w\n7,1.5\n0,#DIV/0!\n1,2\n", fields={"image": "p", "w": "w"})
    data = pack("p,w\n7,1.5\n0,many\n1,2\n", fields={"image": "p", "w_text": "w"})
    assert [sample["w_text"] for sample in data] == ["1.5", "many", "2"]


def test_a_changed_row_is_noticed():
    fields = {"image": "p", "caption": "t"}
    pack("p,t\n7,a\n0,b\n", fields=fields)
    pack("p;t\n7.png;a\n0.png;b\n", fields=fields)
    for changed in ("p,t\n7,a\n0,c\n", "p,t\n0,b\n7,a\n"):
        with pytest.raises(UsageError, match="changed since"):
            pack(changed, fields=fields)


def test_a_part_can_be_sent():
    source = choose_source(table("p,y\n7,a\n0,b\n"), Options(root="images", target=("y",)))
    pickle.loads(pickle.dumps(source.only(np.array([1])))).build(0, record := Record(0))
    assert FILES["0.png"] in record.pieces


def test_a_plain_table_that_lists_images_gets_a_hint():
    assert "root=" in hint_if_paths(Table(table("p,w,y\n7.png,3,1\n0.png,4,0\n"), 1 << 20), "y")
    assert hint_if_paths(Table(table("p,y\n7.5,1\n0.5,0\n"), 1 << 20), "y") is None
