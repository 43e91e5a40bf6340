import pickle
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import encoded, picture, write_files
from typer.testing import CliRunner

import forebay as fb
from forebay._credentials import redacted
from forebay._system.local_paths import local_path
from forebay.cli.app import app
from forebay.errors import StorageError, UsageError

SECRET = "made/up+secret"
URL = f"memory://me:{SECRET}@bucket"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://key:a/b+c@bucket/train.fb is missing", "s3://bucket/train.fb is missing"),
        ("s3://key:12/b@bucket/x", "s3://bucket/x"),
        ("s3:/key:secret@bucket/x", "s3:/bucket/x"),
        ("https://token@host/x", "https://host/x"),
        ("https://user:123/45@host/x", "https://host/x"),
        ("https://jo.doe:123/4@5@host:8443/x?key=a@b", "https://host:8443/x"),
        ("https://host:8443/x?user=a@b&key=1", "https://host:8443/x"),
        ("'https://host/x?signature' or gs://b/x?key=1", "'https://host/x' or gs://b/x"),
        ("zip://*.png::s3://key:secret@bucket/x.zip", "zip://*.png::s3://bucket/x.zip"),
        ("sftp://me:p@ss@host:22/x", "sftp://host:22/x"),
    ],
)
def test_credentials_are_removed_from_urls(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/icons/a@2x.png",
        "http://[::1]:80/a@2x.png",
        "http://localhost:8000/data@v2/x.tar",
        "hf://datasets/owner/name@main/x.parquet",
        "s3://bucket/part-?.tar",
        "C:/Users/me/a:b@c, or me:x@host",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redacted(text) == text


@given(st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=20))
def test_no_password_survives(password):
    password = password.replace("::", ":").lstrip(":")
    assert redacted(f"See s3://key:{password}@bucket/x.") == "See s3://bucket/x."


def test_an_error_holds_no_password():
    error = pickle.loads(pickle.dumps(StorageError(f"Could not write {URL}/x.")))
    assert error.args == ("Could not write memory://bucket/x.",)


def test_local_paths_are_taken_as_they_are(tmp_path):
    assert local_path(f"file://{tmp_path}/a", "output=") == tmp_path / "a"
    assert local_path("run 12:30/a", "output=") == Path("run 12:30/a")
    assert local_path("~/a", "output=") == Path.home() / "a"


CALLS = {
    "labels": lambda: fb.pack("photos", "a.fb", labels=f"{URL}/labels.csv"),
    "subset": lambda: fb.open("photos").subset(f"{URL}/list.txt"),
    "a Path": lambda: fb.open(Path(f"{URL}/train.fb")),
    "a Path to pack to": lambda: fb.pack("photos", Path(f"{URL}/train.fb")),
    "cache_dir": lambda: fb.open("memory://bucket/a.fb", cache_dir=URL, disk="1GB"),
    "an array": lambda: fb.pack((f"{URL}/x.npy", np.zeros(2)), "a.fb"),
    "a mark": lambda: fb.pack([(fb.Image(f"{URL}/1.png"), 0)], "a.fb"),
    "spill_dir": lambda: fb.Pool("8MB", spill_dir=URL),
    "checkpoint": lambda: fb.offload_weights(torch.nn.Linear(2, 2), fb.Pool("8MB"), checkpoint=URL),
    "save_weights": lambda: fb.save_weights(torch.nn.Linear(2, 2), f"{URL}/a.safetensors"),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(Path("photos"), {"a/1.png": encoded(picture(8, 8), "PNG")})
    yield
    assert not list(tmp_path.glob("memory*"))


@pytest.mark.parametrize("name", CALLS)
def test_a_url_is_never_taken_for_a_local_path(name, folder):
    with pytest.raises(fb.ForebayError, match="URL") as raised:
        CALLS[name]()
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "words",
    [f"preview photos -o {URL}/a.png", f"unpack a.fb {URL}", f"diagnose {URL}", f"report {URL}"],
)
def test_a_command_takes_no_url_for_a_local_path(words, folder):
    error = CliRunner().invoke(app, words.split()).exception
    assert isinstance(error, UsageError)
    assert "memory:/bucket" in str(error)
