"""Every codec. A new one is a module beside this, and a line here."""

from forebay.data.codecs import array, coded_frames, image, image_frames, label, mask, row, text
from forebay.data.codecs.stored import StoredCodec
from forebay.data.spec import Field, Spec

CODECS: dict[str, type[StoredCodec]] = {
    codec.name: codec
    for codec in (
        array.ArrayCodec,
        coded_frames.CodedFramesCodec,
        coded_frames.FlowFramesCodec,
        image.ImageCodec,
        image_frames.ImageFramesCodec,
        label.LabelCodec,
        mask.MaskCodec,
        row.RowCodec,
        text.BytesCodec,
        text.TextCodec,
    )
}


def codec_of(field: Field) -> type[StoredCodec]:
    return CODECS[field.codec]


def has_rows(spec: Spec) -> bool:
    return any(codec_of(field).in_rows for field in spec.fields)
