from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.image import PictureCodec
from forebay.data.codecs.preparing import turn_to_decode
from forebay.data.codecs.protocol import CropBox, Region
from forebay.data.spec import Field, Role
from forebay.media import images, png
from forebay.media.crops import FieldFiles, decode_png
from forebay.media.images import Resize, StoredImage

# Up to four bytes in the decoder, in numpy's copy, and with the channels first.
_BYTES_A_PIXEL = 12


class MaskCodec(PictureCodec):
    """A class number for each pixel, as an image file whose palette is not applied."""

    name, role = "mask", Role.MASK

    @classmethod
    def prepare(cls, field: Field, data: bytes, resize: Resize) -> StoredImage:
        with turn_to_decode(data):
            images.check_mask(images.as_array(data))
            height, width = images.decode_mask(images.as_array(data), field.exif_rotate).shape[:2]
        return StoredImage(data, height, width, b"")

    def value(self, index: int, record: Bytes) -> Array:
        return png.decode_mask(self.member(index, record), self.field.exif_rotate)

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        needs: Array = _BYTES_A_PIXEL * sizes.prod(axis=1) + self._take(indices, "size")[:, 0]
        return needs

    def members(self, indices: Array | slice) -> FieldFiles | None:
        extents = self._take(indices, "start", "size", "crop_start", "crop_size")
        return None if self.field.exif_rotate else FieldFiles(decode_png, extents)

    def _region(self, index: int, record: Bytes, box: CropBox, scratch: Bytes) -> Region:
        data, rotate = self.member(index, record), self.field.exif_rotate
        mask, top, left = None, box[0], box[1]
        if file := png.parse(data, rotate):
            self._check_size(index, (file.height, file.width))
            mask = png.mask_box(file, box)
        if mask is None:
            mask, top, left = images.decode_mask(data, rotate), 0, 0
            self._check_size(index, mask.shape[:2])
        return Region(mask if mask.ndim == 2 else mask.transpose(2, 0, 1).copy(), top, left)

    def speed(self) -> tuple[bool, str]:
        return True, "PNGs are decoded only as far as the crop, and other files whole"
