"""Every codec. A new one is a module beside this, and a line here."""

from forebay.data.codecs import (
    array,
    coded_frames,
    flow,
    image,
    image_frames,
    instances,
    label,
    mask,
    packets,
    points,
    raster,
    row,
    text,
    tiled_pictures,
    tokens,
)
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import StoredCodec
from forebay.data.spec import Field, Spec
from forebay.media.images import StoredImage

CODECS: dict[str, type[StoredCodec]] = {
    codec.name: codec
    for codec in (
        array.ArrayCodec,
        coded_frames.CodedFramesCodec,
        coded_frames.FlowFramesCodec,
        flow.FlowCodec,
        image.ImageCodec,
        image_frames.ImageFramesCodec,
        instances.InstancesCodec,
        label.LabelCodec,
        mask.MaskCodec,
        packets.H264Codec,
        packets.PacketsCodec,
        points.BoxesCodec,
        points.KeypointsCodec,
        raster.RasterCodec,
        row.RowCodec,
        text.BytesCodec,
        text.TextCodec,
        tokens.TokenIdsCodec,
        tokens.TokenLabelsCodec,
    )
}
TILED_CODECS = {
    codec.name: codec for codec in (tiled_pictures.TiledImageCodec, tiled_pictures.TiledMaskCodec)
}
"""The codecs that take the place of those with the same names, for a field that is `tiled`."""


def codec_of(field: Field) -> type[StoredCodec]:
    return (TILED_CODECS.get(field.codec) if field.tiled else None) or CODECS[field.codec]


def add_picture(
    record: Record, field: Field, suffix: str, picture: StoredImage, prefix: str = ""
) -> None:
    """Add a checked image or mask to a record, as its file or as tiles."""
    codec = codec_of(field)
    assert issubclass(codec, image.PictureCodec | tiled_pictures.TiledPictureCodec)
    codec.add_file(record, field, suffix, picture, prefix)


def has_rows(spec: Spec) -> bool:
    return any(codec_of(field).in_rows for field in spec.fields)
