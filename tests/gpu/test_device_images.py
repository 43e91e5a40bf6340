"""Images cross as uint8 from pinned memory, and end as they do on the host."""

import numpy as np
import pytest
import torch
from making import picture
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import forebay as fb
from forebay import transforms as T
from forebay.errors import UsageError

NORMALIZE = T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
CROP = T.RandomResizedCrop(40)
NOISE = T.RandomErasing(0.7, value="random")
# Workers would send batches of the next epoch too.
ALONE = {"workers": 0}
MIX = T.RandomChoice([T.MixUp(num_classes=3), T.CutMix(num_classes=3), []])


def image(number):
    return fb.Image(picture(48 + number % 3 * 8, 64 - number % 2 * 16, number))


def pair(number):
    return image(number), number % 3


def named(number):
    return {"image": image(number), "label": number % 3}


def segmented(number):
    classes = np.full((48 + number % 3 * 8, 64 - number % 2 * 16), number, np.uint8)
    return {"image": image(number), "mask": fb.Mask(classes)}


def detected(number):
    boxes = fb.Boxes(np.array([[2, 3, 30, 40]] * (1 + number % 2), np.float32))
    return image(number), {"boxes": boxes, "labels": np.arange(1 + number % 2)}


def clip(number):
    return fb.Video(np.stack([picture(48, 48, number + at) for at in range(4)])), number % 3


def same(pixels):
    return pixels


PER_FRAME = T.Normalize(np.linspace(0.1, 0.6, 6), 0.5)
RECIPES = {
    "noise and mixing": (pair, [CROP, T.ToTensor(), NORMALIZE, NOISE, MIX], {}),
    "erasing between scalings": (
        named,
        [CROP, T.ToTensor(), T.RandomApply([T.RandomErasing(1, value=(1, 0, 0.5))]), NORMALIZE],
        {"with_index": True},
    ),
    "views": (pair, [T.Views([CROP, NORMALIZE], [same, CROP, T.ToTensor(), NOISE])], {}),
    "views of a dict": (named, [T.Views([CROP], [T.CenterCrop(32)]), NORMALIZE, NOISE], {}),
    "ten crops": (pair, [T.TenCrop(32), NORMALIZE, NOISE], {}),
    "segmentation": (segmented, [CROP, NORMALIZE], {}),
    "detection": (detected, [NORMALIZE, NOISE, T.SanitizeBoundingBoxes()], {}),
    "padding": (segmented, [NORMALIZE, NOISE], {"pad": 32}),
    "buckets": (pair, [NORMALIZE, NOISE], {"buckets": [(32, 48), (48, 32)]}),
    "clips": (clip, [T.RandomClip(2), CROP, NORMALIZE, NOISE, MIX], {}),
    "stacked frames": (clip, [T.RandomClip(2), PER_FRAME, NOISE, T.StackFrames()], {}),
}


@pytest.fixture
def uploads(gpu, monkeypatch):
    """The dtype and the bytes of each upload, and whether it came from pinned pages."""
    streams = type(fb.memory.streams.streams_of(torch.device(gpu.device)))
    found, pinned, upload, pin = [], [], streams.upload, streams.pin

    def noting_upload(self, source):
        is_pinned = any(source.data_ptr() in addresses for addresses in pinned)
        found.append((source.dtype, source.nbytes, is_pinned))
        return upload(self, source)

    def noting_pin(self, pages):
        start, unpin = np.frombuffer(pages, np.uint8).ctypes.data, pin(self, pages)
        pinned.append(addresses := range(start, start + len(pages)))
        return lambda: (pinned.remove(addresses), unpin())

    monkeypatch.setattr(streams, "upload", noting_upload)
    monkeypatch.setattr(streams, "pin", noting_pin)
    return found


def compare(gpu, data, steps, size=4, **options):
    """Assert that the device gets the host's batches, and return the values of those."""
    options |= {"transform": steps, "shuffle": True}
    with fb.Loader(data, size, **options) as loader:
        expected, structure = tree_flatten(list(loader))
    with fb.Loader(data, size, device=gpu.device, **options) as loader:
        found, found_structure = tree_flatten(list(loader))
    assert found_structure == structure
    assert {value.device.type for value in found} == {gpu.device}
    torch.testing.assert_close([value.cpu() for value in found], expected, rtol=0, atol=1e-6)
    return expected


def assert_crossed_as_bytes(uploads, values):
    pixels = sum(v.numel() for v in values if v.dtype == torch.float32 and v.ndim >= 3)
    masks = sum(v.numel() for v in values if v.dtype != torch.float32 and v.ndim >= 3)
    assert sum(nbytes for dtype, nbytes, _ in uploads if dtype == torch.uint8) == pixels + masks
    assert sum(nbytes for dtype, nbytes, _ in uploads if dtype == torch.float32) < pixels / 50


@pytest.mark.parametrize("name", RECIPES)
def test_images_cross_as_uint8_and_end_as_on_the_host(name, gpu, uploads, tmp_path):
    sample, steps, options = RECIPES[name]
    samples = [sample(number) for number in range(14)]
    for data in [fb.pack(samples, tmp_path / "pack")] + [samples] * ("buckets" not in options):
        uploads.clear()
        assert_crossed_as_bytes(uploads, compare(gpu, data, steps, **ALONE, **options))


@pytest.mark.parametrize("library", ["timm", "torchvision", "albumentations", "transformers"])
def test_pasted_recipes_cross_as_uint8(library, gpu, uploads, tmp_path):
    module, sample = pytest.importorskip(library), pair
    if library == "timm":
        erasings = [
            module.data.create_transform(32, True, re_prob=0.8, re_mode=mode, re_count=3)
            for mode in ("const", "rand", "pixel")
        ]
        mix = module.data.Mixup(0.8, 1, mode="elem", prob=0.8, num_classes=3)
        recipes = [[erasing, mix] for erasing in erasings]
    elif library == "torchvision":
        from torchvision.transforms import v2

        floats = v2.ToDtype(torch.float32, scale=True)
        steps = [v2.ToImage(), v2.RandomResizedCrop(32), floats, v2.RandomErasing()]
        recipes = [v2.Compose([*steps, v2.ToPureTensor()])]
    elif library == "albumentations":
        steps = [module.Resize(32, 32), module.Normalize(), module.ToTensorV2()]
        boxes = module.BboxParams("pascal_voc", ["labels"])
        recipes, sample = [module.Compose(steps, bbox_params=boxes)], detected
    else:
        recipes = [module.ViTImageProcessor(size={"height": 32, "width": 32})]
    data = fb.pack([sample(number) for number in range(12)], tmp_path / "pack")
    for recipe in recipes:
        uploads.clear()
        assert_crossed_as_bytes(uploads, compare(gpu, data, recipe, **ALONE))


@pytest.mark.parametrize("options", [{}, {"pad": 32}], ids=str)
def test_a_batch_of_bytes_and_floats_is_finished_on_the_host(options, gpu):
    pixels = [torch.from_numpy(picture(40, 40, at)).permute(2, 0, 1) for at in range(12)]
    samples = [(each if at % 5 else each / 255, at) for at, each in enumerate(pixels)]
    compare(gpu, samples, [NORMALIZE, NOISE], **options)


def test_what_follows_floats_on_the_host_stays_there(packed, gpu, uploads):
    compare(gpu, packed, [CROP, T.ToTensor(), same, NORMALIZE, NOISE], 64)
    assert torch.uint8 not in {dtype for dtype, _, _ in uploads}


def test_skipped_samples_leave_the_others_their_draws(gpu):
    class Some(list):
        def __getitem__(self, at):
            return pair(at) if at % 3 else 1 / 0

    with pytest.warns(UserWarning, match="Skipping"):
        compare(gpu, Some(range(12)), [CROP, NORMALIZE, NOISE, MIX], on_error="skip", max_errors=9)


def test_a_rank_without_samples_gets_empty_floats(gpu, tmp_path):
    data = fb.pack([pair(number) for number in range(5)], tmp_path / "pack")
    values = compare(gpu, data, [CROP, NORMALIZE, NOISE], 1, rank=1, world_size=2)
    assert values[-2].shape == (0, 3, 40, 40)


@pytest.mark.parametrize(
    ("step", "message"), [(T.Normalize(120, 60), "0 to 255"), (T.Normalize([0, 0], 1), "channels")]
)
def test_a_wrong_normalize_is_refused_as_on_the_host(step, message, packed, gpu):
    with pytest.raises(UsageError, match=message):
        next(iter(fb.Loader(packed, 4, transform=[CROP, step], device=gpu.device)))


def test_handing_over_never_waits_for_the_device(packed, gpu):
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            is_sized = "output_size" in (options or {})
            is_dynamic = torch.Tag.dynamic_output_shape in operator.tags and not is_sized
            # Only a mask gives indexing a shape that depends on values.
            if operator in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
                is_dynamic = any(at is not None and at.dtype == torch.bool for at in arguments[1])
            seen[operator] = is_dynamic or torch.Tag.data_dependent_output in operator.tags
            return operator(*arguments, **options or {})

    seen, steps = {}, [CROP, NORMALIZE, NOISE, T.MixUp(), T.CutMix()]
    with fb.Loader(packed, 32, transform=steps, device=gpu.device) as loader:
        next(batches := iter(loader))
        if gpu.is_real:
            torch.cuda.set_sync_debug_mode("error")
        try:
            with Operators():
                next(batches)
        finally:
            if gpu.is_real:
                torch.cuda.set_sync_debug_mode("default")
    assert torch.ops.aten.index_put_.default in seen
    assert not any(seen.values())


@pytest.mark.parametrize("value", [0, (1, 0, 0.5), "random"], ids=str)
def test_erasing_leaves_no_broadcasting_to_deterministic_indexing(value, gpu):
    class Writes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator is torch.ops.aten.index_put_.default:
                _, (rows, *_), values = arguments
                shapes.append((values.shape, (len(rows), 4, 3)))
            return operator(*arguments, **options or {})

    shapes, steps = [], [NORMALIZE, T.RandomErasing(1, value=value)]
    torch.use_deterministic_algorithms(True)
    try:
        with Writes():
            compare(gpu, [clip(number) for number in range(4)], steps, **ALONE)
    finally:
        torch.use_deterministic_algorithms(False)
    ((given, whole),) = shapes
    assert given == whole


def stacked_channels_last(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return images.contiguous(memory_format=torch.channels_last).bfloat16(), labels, labels.sum()


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([T.Resize((128, 128)), NORMALIZE], {"collate": stacked_channels_last}),
        ([T.Resize(128)], {"collate": lambda samples: [x.clone() for x, _ in samples]}),
        ([T.Resize(128), NORMALIZE], {}),
        ([T.Resize(128), same, NORMALIZE], {}),
        ([T.Resize(128), NORMALIZE], {"pad": 16}),
        ([NORMALIZE], {"buckets": [(128, 192), (160, 128)]}),
    ],
    ids=["collate", "ragged collate", "list", "list from a function", "pad", "buckets"],
)
def test_batches_of_any_form_cross_from_pinned_memory(steps, options, gpu, uploads, tmp_path):
    data = fb.pack([pair(number) for number in range(24)], tmp_path / "pack")
    compare(gpu, data, steps, 6, drop_last=True, memory="60MB", **options)
    images = [is_pinned for _, nbytes, is_pinned in uploads if nbytes >= 3 * 128 * 128]
    assert images
    assert all(images)


def test_staging_keeps_strides_reuses_its_blocks_and_unpins_them(packed, streams):
    options = {"collate": stacked_channels_last, "workers": 0, "drop_last": True}
    with fb.Loader(packed, 8, transform=T.Resize((96, 96)), device="cpu", **options) as loader:
        assert all(x.is_contiguous(memory_format=torch.channels_last) for x, _, _ in loader)
        assert streams.pins == len(streams.pinned) < len(loader)
    assert (streams.faults, streams.pinned) == ([], [])
