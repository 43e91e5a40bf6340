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
    row,
    text,
    tokens,
)
from forebay.data.codecs.stored import StoredCodec
from forebay.data.spec import Field, Spec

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
        row.RowCodec,
        text.BytesCodec,
        text.TextCodec,
        tokens.TokenIdsCodec,
        tokens.TokenLabelsCodec,
    )
}


def codec_of(field: Field) -> type[StoredCodec]:
    return CODECS[field.codec]


def has_rows(spec: Spec) -> bool:
    return any(codec_of(field).in_rows for field in spec.fields)
