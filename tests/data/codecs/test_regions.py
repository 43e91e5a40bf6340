"""Each pixel codec gives the box that is asked for, within the scratch that it names."""

import numpy as np
import pytest
from making import encoded, flow_tree, npy, picture, pillow, write_files

import forebay as fb
from forebay.data.codecs.pieces import Pieces
from forebay.media.images import BadMediaError

BOX = TOP, LEFT, BOTTOM, RIGHT = 9, 17, 30, 44
FILES = {
    "a/0.jpg": encoded(picture(90, 120), quality=95),
    "a/1.png": encoded(picture(90, 120, 1), "PNG"),
}


def boxes(data, index, frames=None, damage=False):
    """The box of each region, as h×w×C. Of a video, only the bytes that it needs are given."""
    codec, indices = data._store.codecs[0], np.array([index])
    record = data._store.read(index)
    if (sizes := codec.sizes(indices)) is None:
        sizes = np.array([codec.size(0, record)])
    scratch, found = np.empty(codec.scratch_bytes(indices, sizes).item(), np.uint8), []
    if codec.field.timed:
        (starts,), (stops,) = codec.extents(indices, None if frames is None else frames[None])
        assert frames is None or max(stops - starts) <= codec.longest_frame()
        memory = np.concatenate([record[a:b] for a, b in zip(starts, stops, strict=True)])
        memory[-1] ^= damage
        pieces = Pieces(memory, starts, np.cumsum(stops - starts) - (stops - starts))
        regions = codec.clip(index, pieces, BOX, scratch, frames)
    else:
        regions = codec.regions(index, record, BOX, scratch)
    for pixels, top, left in regions:
        assert pixels.flags.c_contiguous
        assert pixels.flags.writeable
        assert pixels.dtype == codec.dtype or not codec.channels
        last = pixels if codec.interleaved or pixels.ndim == 2 else pixels.transpose(1, 2, 0)
        found.append(last[TOP - top : BOTTOM - top, LEFT - left : RIGHT - left].copy())
    return np.stack(found)


def cut(frames):
    return np.stack(frames)[:, TOP:BOTTOM, LEFT:RIGHT]


def frames_pack(tmp_path, video):
    files = {f"a/v/{number}.npy": npy(frame) for number, frame in enumerate(video)}
    return fb.pack(write_files(tmp_path / "source", files), tmp_path / "pack")


@pytest.mark.parametrize("packed", [True, False])
def test_images_are_pillows(packed, tmp_path):
    source = write_files(tmp_path / "source", FILES)
    data = fb.pack(source, tmp_path / "pack") if packed else fb.open(source)
    for index, file in enumerate(FILES.values()):
        assert np.array_equal(boxes(data, index), cut([pillow(file)]))
    members = data._store.codecs[0].members(slice(None))
    assert (members.places[:, 3] > 0).tolist() == [True, False] if packed else members is None
    is_fast, words = data._store.codecs[0].speed()
    assert not is_fast
    assert ("1 of 2 images have no crop index" if packed else "fb.pack") in words


@pytest.mark.parametrize("mask", [picture(40, 50)[..., 0].astype(int) * 9, picture(40, 50)])
def test_masks_keep_their_numbers(mask, tmp_path):
    data = fb.pack([{"mask": fb.Mask(mask)}], tmp_path / "pack")
    assert np.array_equal(boxes(data, 0), cut([mask]))


def test_frames_may_be_files_with_and_without_a_crop_index(tmp_path):
    data = fb.pack(write_files(tmp_path / "source", FILES), tmp_path / "pack", frames=True)
    assert np.array_equal(boxes(data, 0), cut(list(map(pillow, FILES.values()))))
    assert np.array_equal(boxes(data, 0, np.array([1])), cut([pillow(FILES["a/1.png"])]))


def test_a_clip_of_flow_is_checked_by_its_own_frames(tmp_path):
    videos = flow_tree(tmp_path / "source", {"a/one": 3, "a/two": 6})
    data, frames = fb.pack(tmp_path / "source", tmp_path / "pack"), np.array([2, 2, 4])
    assert data._store.codecs[0].frame_counts(slice(None)).tolist() == [3, 6]
    assert np.array_equal(boxes(data, 1, frames), cut(videos["a/two"][frames]))
    with pytest.raises(BadMediaError, match="checksum"):
        boxes(data, 1, frames, damage=True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float16", "float32", "float64"])
def test_frames_of_numbers_become_bytes_or_float32(dtype, tmp_path):
    video = np.stack([picture(40, 50, seed) for seed in range(3)]).astype(dtype)
    found = boxes(frames_pack(tmp_path, video), 0)
    assert found.dtype == (np.uint8 if dtype == "uint8" else np.float32)
    assert np.array_equal(found, cut(video))


def test_complex_frames_are_stored_but_never_loaded_as_their_real_part(tmp_path):
    data = frames_pack(tmp_path, video := np.full((1, 40, 50, 1), 1 + 2j, np.complex64))
    assert np.array_equal(data[0][0], video)
    with pytest.raises(BadMediaError, match="complex numbers"):
        boxes(data, 0)
