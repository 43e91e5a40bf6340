import io

import numpy as np
import pytest
from making import flo, flow_field, npy, read_files, write_files
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError, ForebayWarning, UsageError

FLOW = flow_field(24, 32).astype(np.float16).astype(np.float32)


def frames(root, frame):
    return write_files(root / "source", {"v/1.npy": npy(frame)})


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_npy_frames_that_are_said_to_be_flow_behave_as_flo_files(dtype, tmp_path):
    options = {"resize": (12, 24), "max_error": 1 / 16, "flow": True}
    sources = (
        frames(tmp_path, FLOW.astype(dtype)),
        write_files(tmp_path / "flo", {"v/1.flo": flo(FLOW)}),
    )
    steps = [T.RandomHorizontalFlip(1), T.Resize(6)]
    packs = [fb.pack(source, f"{source}.fb", **options) for source in sources]
    ((found, _),), ((expected, _),) = (fb.Loader(p, transform=steps, output="numpy") for p in packs)
    assert np.array_equal(found, expected)


def test_two_channels_are_never_guessed_to_be_flow(tmp_path):
    source = frames(tmp_path, FLOW)
    with pytest.raises(UsageError, match="pass flow=True"):
        fb.pack(source, tmp_path / "pack")
    data = fb.pack(source, tmp_path / "pack", flow=False)
    ((x, _),) = fb.Loader(data, transform=T.RandomHorizontalFlip(1), output="numpy")
    assert np.array_equal(x[0, 0, 0], FLOW[:, ::-1, 0])
    with pytest.raises(UsageError, match="other options"):
        fb.pack(source, tmp_path / "pack", flow=True)


def test_what_is_not_flow_is_refused_and_rounding_is_told(folder, tmp_path):
    for frame in (np.zeros((8, 8, 3), "f4"), np.zeros((8, 8, 2), "u1")):
        with pytest.raises(DataError, match=r"1\.npy is .* flow is H×W×2"):
            fb.pack(frames(tmp_path, frame), tmp_path / frame.dtype.name, flow=True)
    with pytest.raises(UsageError, match="cannot take flow"):
        fb.pack(folder, tmp_path / "pack", flow=True)
    with pytest.warns(ForebayWarning, match="rounded to float32"):
        fb.pack(frames(tmp_path, np.full((8, 8, 2), 0.1)), tmp_path / "pack", flow=True)


def test_the_command_packs_flow_and_gives_the_npy_files_back(command, tmp_path):
    source = frames(tmp_path, FLOW)
    assert "pass --flow" in command("pack", source, tmp_path / "pack", status=2).err
    assert not command("pack", source, tmp_path / "pack", "--flow").err
    command("unpack", tmp_path / "pack", tmp_path / "out")
    assert np.array_equal(np.load(io.BytesIO(read_files(tmp_path / "out")["v/1.npy"])), FLOW)


def test_the_estimate_of_a_pack_that_grows_says_larger(command, tmp_path):
    source = frames(tmp_path, np.zeros((5, 5), "u1"))
    assert "× larger" in command("pack", source, tmp_path / "pack", "--dry-run").out


def test_frames_are_resized_as_by_pillows_bilinear(tmp_path):
    frame = np.random.default_rng(0).random((24, 32), "f4")
    ((found,), _) = fb.pack(frames(tmp_path, frame), tmp_path / "pack", resize=(9, 16))[0]
    expected = Image.fromarray(frame).resize((16, 9), Image.Resampling.BILINEAR)
    assert np.allclose(found[..., 0], expected, atol=1e-5)
