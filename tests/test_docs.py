"""The manual's examples give their results, its commands take their flags, and its links work."""

import json
import os
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import av
import manual
import numpy as np
import pyarrow.parquet
import pytest
import surface
import torch
from making import ROOT, flow_tree, image_folder, read_files, write_tar
from manual import PAGES, blocks
from PIL import Image

import forebay as fb
from forebay.data.sources.demo_images import write_demo_images

# These pages are for look-up, so their first example need not stand alone.
REFERENCES = {"api.md", "formats.md", "CONTRIBUTING.md", "CHANGELOG.md"}
# These pages' Python examples write the files that their commands read, so the commands are run.
WITH_OWN_DATA = {"svm.md", "tables.md"}


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that the examples take for granted. Each page gets a copy."""
    root = tmp_path_factory.mktemp("given")
    folder = image_folder(root / "imagenet/train", 20)
    flow_tree(root / "ucf/flow", {"walk/1": 10}, 224, 230)
    (root / "trainlist01.txt").write_text("class0/0000.avi 1\n")
    (root / "shards").mkdir()
    image = next(iter(read_files(folder / "class0").values()))
    for number in range(147):
        members = {f"{number}.jpg": image, f"{number}.cls": b"0", f"{number}.txt": b"a cat"}
        write_tar(root / f"shards/train-{number:04d}.tar", members)
    _write_sources(root, image)
    _write_video(video := root / "kinetics/train/walk/1.mp4")
    write_tar(root / "webvid.tar", {"1.mp4": video.read_bytes(), "1.txt": b"a walk"})
    (root / "videos.csv").write_text("path,class\nwalk/1.mp4,walk\n")
    return root


def _write_video(path):
    path.parent.mkdir(parents=True)
    with av.open(path, "w") as out:
        stream = out.add_stream("mpeg4", 25, width=224, height=224)
        for _ in range(61):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((224, 224), "u1"), "gray")))
        out.mux(stream.encode())


def _write_sources(root, image):
    for name in ("images", "train2017"):
        (root / name).mkdir()
        (root / name / "1.jpg").write_bytes(image)
    with Image.open(root / "images/1.jpg") as photo:
        width, height = photo.size
    Image.new("L", (width, height)).save(root / "1.png")
    shutil.copy(root / "images/1.jpg", root)
    (root / "masks").mkdir()
    shutil.copy(root / "1.png", root / "masks")
    shutil.copytree(root / "images", root / "pets/train")
    (root / "pets/train/1.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (root / "pets/data.yaml").write_text("train: train\nnames: [cat]\n")
    (root / "train.csv").write_text("path,mask_path,breed,cat,dog\n1.jpg,1.png,pug,0,1\n")
    shutil.make_archive(root / "train", "zip", root / "imagenet", "train")
    shutil.make_archive(root / "train2017", "zip", root, "train2017")
    os.rename(shutil.make_archive(root / "a", "gztar", root, "imagenet"), root / "imagenette2.tgz")
    with zipfile.ZipFile(root / "kaggle.zip", "w") as archive:
        archive.write(root / "train.csv", "train.csv")
        archive.writestr("train/1.jpg", image)
    box = {"bbox": [1, 1, 8, 8], "segmentation": [[1, 1, 9, 1, 9, 9]], "category_id": 1}
    coco = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": width, "height": height}],
        "annotations": [{"id": 1, "image_id": 1, **box}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (root / "instances_train2017.json").write_text(json.dumps(coco))
    (root / "data").mkdir()
    table = pyarrow.table({"image": [image], "label": [0], "text": ["a cat"]})
    pyarrow.parquet.write_table(table, root / "data/train-0.parquet")


@pytest.fixture(scope="module")
def demo_images(tmp_path_factory):
    write_demo_images(folder := tmp_path_factory.mktemp("demo"))
    return folder


@pytest.fixture
def after_the_demo(demo_images, tmp_path, monkeypatch):
    """Work in a folder that holds only the images that `forebay demo` leaves."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "forebay-demo").mkdir()
    (tmp_path / "forebay-demo/images").symlink_to(demo_images)


def given(files):
    """Copy `files` here, and return the names that a page's later examples take for granted."""

    def copy(source, dest):
        return dest if os.path.exists(dest) else shutil.copy2(source, dest)

    shutil.copytree(files, Path.cwd(), copy_function=copy, dirs_exist_ok=True)
    folder = Path.cwd() / "imagenet/train"
    data = fb.pack(folder, "given.fb")
    return {
        "fb": fb,
        "T": fb.transforms,
        "torch": torch,
        "data": data,
        "hugging_face_dataset": "data",
        "loader": fb.Loader(data, 4),
        "rows": [("kinetics/train/walk/1.mp4", np.zeros((60, 224, 224, 2), "f4"), 0, "a walk")],
        "pairs": [(folder / data.key(0), np.zeros(data[0][0].shape[:2], int))],
    }


def run_examples(page, files, *, peers):
    """Run a page's examples in order. Those that need timm or torchvision run only with `peers`."""
    examples, names = [each for each in blocks(page) if not manual.downloaded_model(each)], {}
    if page.name not in REFERENCES:
        assert any(map(manual.promises, examples)), "No result of this page is checked."
        if not manual.needs_peers(first := examples.pop(0)) or peers:
            manual.run(first, names, page.name)
    names = given(files) | names
    for block in examples:
        if not manual.needs_peers(block) or peers:
            manual.run(block.replace("s3://", "memory://"), names, page.name)


@pytest.mark.filterwarnings("ignore::forebay.errors.ForebayWarning")
@pages_with("python")
def test_the_examples_print_what_they_promise(page, files, after_the_demo, command):
    run_examples(page, files, peers=False)
    for line in manual.commands(page) if page.name in WITH_OWN_DATA else ():
        manual.run_command(line, command)


@pytest.mark.parametrize("page", ["README.md", "docs/transformers.md"])
def test_the_examples_that_download_a_model_fine_tune_it(page, tmp_path, monkeypatch):
    """A folder with the model's name stands in for the hub."""
    from tokenizing import tiny_tokenizer, transformers

    monkeypatch.chdir(tmp_path)
    (block,) = filter(manual.downloaded_model, blocks(ROOT / page))
    name, tokenizer = manual.downloaded_model(block), tiny_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    (before := transformers.LlamaForCausalLM(config)).save_pretrained(name)
    tokenizer.save_pretrained(name)
    manual.run(block, names := {}, page)
    (checkpoint,) = tmp_path.glob("tuned/checkpoint-*")
    after = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    batch = next(iter(names["loader"]))
    assert after(**batch).loss < before(**batch).loss


@pytest.mark.parametrize(
    "example",
    [
        "print(0.387)  # about 0.965",
        "print('accuracy', 1)  # accuracy",
        "print((2, 3))  # (2, ..., 4)",
        "for _ in ():\n    print(1)  # 1",
    ],
)
def test_a_broken_promise_fails(example):
    manual.run("print('loss', 0.97, (2, 3))  # loss about 0.96 (2, ...)", {}, "right")
    with pytest.raises(AssertionError, match="wrong"):
        manual.run(example, {}, "wrong")


@pages_with("sh")
def test_the_commands_take_the_arguments_that_are_shown(page):
    lines = "\n".join(manual.commands(page))
    for line in re.findall(r"(?:^|-m )forebay (.*)", lines, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        if name == "svm":
            flags = [word for word in arguments if re.match(r"--?[a-z]", word)]
            assert all(f"  {flag} " in surface.LIBSVM[arguments[0]] for flag in flags)
        else:
            assert not surface.commands()[name].make_context(name, arguments).args


def test_every_transform_has_a_picture_and_a_row():
    import gallery

    drawn = {type(step).__name__ for steps in gallery.SHEETS.values() for step in steps}
    assert drawn == set(fb.transforms.__all__)
    assert all(name in (ROOT / "docs/transforms.md").read_text() for name in drawn)


def test_links_lead_to_files_and_headings_that_exist():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), page
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                known = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in known, page


@pytest.mark.parametrize("page", surface.PAGES)
def test_the_reference_is_current(page):
    assert (surface.DOCS / page).read_text() == surface.PAGES[page](), "Run make reference."
