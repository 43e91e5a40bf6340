import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.remote import Location
from forebay.data.codecs.preparing import prepare_image
from forebay.data.codecs.protocol import CropBox, PixelCodec, Region
from forebay.data.codecs.record import CROP_SUFFIX, Record
from forebay.data.codecs.stored import Bounds, Exported, Files, MemberCodec, Rows, within_record
from forebay.data.spec import Field, Role, Spec
from forebay.media import images
from forebay.media.crops import FieldFiles, decode_jpeg, expect_images
from forebay.media.images import Resize, StoredImage
from forebay.media.tiles.pictures import image_suits_tiles

# From this size on, decoding a whole lossless file takes most of a sample's time.
_LARGE_PIXELS = 512 * 512


class PictureCodec(MemberCodec, PixelCodec):
    """What images and masks share: a file, and its size in the index."""

    parts = ("start", "size", "height", "width", "crop_start", "crop_size")

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        yield from within_record(field.column("crop_start"), field.column("crop_size"), rows)

    @classmethod
    def prepare(cls, field: Field, data: bytes, resize: Resize) -> StoredImage:
        """Check that a file decodes, and measure it."""
        raise NotImplementedError

    @classmethod
    def add_file(
        cls, record: Record, field: Field, suffix: str, image: StoredImage, prefix: str = ""
    ) -> None:
        start = record.add(prefix + (image.suffix or suffix.lower()), image.data)
        crop_start = record.add(prefix + CROP_SUFFIX, image.crop_index) if image.crop_index else 0
        size = image.height, image.width
        values = start, len(image.data), *size, crop_start, len(image.crop_index)
        record.columns.update(zip(cls.columns(field), values, strict=True))
        if cls.role is Role.IMAGE and not field.tiled and size[0] * size[1] >= _LARGE_PIXELS:
            record.suits_tiles |= image_suits_tiles(image.data)


class ImageCodec(PictureCodec):
    """An image file as it was given, with a crop index beside it if it is a plain JPEG."""

    name, role = "image", Role.IMAGE
    channels, interleaved = 3, True

    @classmethod
    def prepare(cls, field: Field, data: bytes, resize: Resize) -> StoredImage:
        return prepare_image(data, resize, field.exif_rotate, field.tiled)

    def value(self, index: int, record: Bytes) -> Bytes:
        return images.decode(self.member(index, record), self.field.exif_rotate)

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        lengths, crop_lengths = self._take(indices, "size", "crop_size").T
        return decoding_bytes(sizes, lengths, crop_lengths > 0)

    def members(self, indices: Array | slice) -> FieldFiles:
        ranges = self._take(indices, "start", "size", "crop_start", "crop_size")
        return FieldFiles(decode_jpeg, ranges)

    def _region(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Region:
        data = self.member(index, record)
        if length := self._column["crop_size"].item(index):
            crop_index = record[self._column["crop_start"].item(index) :][:length]
            return Region(images.decode_box(data, crop_index, list(box), scratch), box[0], box[1])
        pixels = images.decode(data, self.field.exif_rotate, scratch)
        self._check_size(index, pixels.shape[:2])
        return Region(pixels, 0, 0)

    def speed(self) -> tuple[bool, str]:
        return crop_speed(self._column["crop_size"], "images")

    def export(self, sample: Exported) -> Files:
        if sample.had_files:
            yield image_file(sample, sample.key, self.member(sample.index, sample.record))
        else:
            yield from super().export(sample)


class UnpackedImageCodec(PixelCodec):
    """An image in a folder. The record is the file, and nothing is known of it but its length."""

    channels, interleaved = 3, True

    def __init__(self, field: Field, folder: Location, lengths: Array) -> None:
        self.field, self._folder, self._lengths = field, folder, lengths

    def value(self, index: int, record: Bytes, scratch: Bytes | None = None) -> Bytes:
        return images.decode_source(record, self.field.exif_rotate, scratch)

    def sizes(self, indices: Array | slice) -> None:
        return None

    def size(self, index: int, record: Bytes) -> tuple[int, int]:
        return images.measure(record, self.field.exif_rotate)

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        return decoding_bytes(sizes, self._lengths[indices], False)

    def _region(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Region:
        return Region(self.value(index, record, scratch), 0, 0)

    def speed(self) -> tuple[bool, str]:
        return False, "decoded whole, because the folder is not packed; pack it with fb.pack"


def decoding_bytes(sizes: Array, lengths: Array, indexed: Array | bool) -> Array:
    return images.scratch_bytes(sizes[:, 0], sizes[:, 1], lengths, indexed)  # type: ignore[arg-type, return-value]


def crop_speed(crop_lengths: Array, noun: str) -> tuple[bool, str]:
    unindexed, total = len(crop_lengths) - int(np.count_nonzero(crop_lengths)), len(crop_lengths)
    if 2 * unindexed < total:
        rest = f", except for {unindexed:,} of {total:,} {noun} with no crop index"
        return True, f"only the crop is decoded{rest if unindexed else ''}"
    return False, (
        f"decoded whole, because {unindexed:,} of {total:,} {noun} have no crop index; "
        "only baseline JPEGs of 4 kB or more get one, so pack lossless images with tiles=True"
    )


def image_file(sample: Exported, name: str, data: Bytes) -> tuple[str, bytes]:
    """Return an exported file's name and content. Add ".jpg" if resizing has made it a JPEG."""
    content = data.tobytes()
    is_jpeg = sample.resized and content.startswith(b"\xff\xd8")
    needs_suffix = is_jpeg and not name.lower().endswith((".jpg", ".jpeg"))
    return f"{name}.jpg" if needs_suffix else name, content


def expect_loading(spec: Spec) -> None:
    """If these samples hold images, begin to compile the kernels that will load them."""
    if any(field.codec == ImageCodec.name for field in spec.fields):
        expect_images()
