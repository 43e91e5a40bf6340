"""Draw a transformed sample as one tile of `forebay preview`."""

from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.inference import TARGET_NAMES, infer_spec
from forebay.data.marks import Packed
from forebay.data.spec import Field, Path, Role, Spec
from forebay.media.contact_sheet import Tile, as_picture, stretched, zoom_for
from forebay.media.overlays import Canvas, colour_of
from forebay.media.points import Points
from forebay.transforms._sample import at_path

_TEXT_LINES, _TARGET_LINES = 5, 3
_MOST_NUMBERS = 32
_MOST_REGIONS = 256
"""A mask with more values than this is a measurement, such as depth."""
_BACKDROP = 48


class Drawing:
    """Draws each image, raster and flow of a sample as a picture. Boxes, keypoints and the first
    mask go over the first picture, and each further mask over a copy of it."""

    def __init__(self, spec: Spec, classes: list[str], sample: Any) -> None:
        self._spec, self._classes = spec, classes
        self._paths = dict(zip(spec.fields, spec.paths, strict=True))
        self._values = {field: at_path(sample, path) for field, path in self._paths.items()}

    def _with(self, *roles: Role) -> list[tuple[Field, Any]]:
        return [item for role in roles for item in self._values.items() if item[0].role is role]

    def tile(self) -> Tile:
        first, *later = self._pictures()
        zoom = zoom_for(first.shape[1])
        masks = [(field, mask) for field, mask in self._with(Role.MASK) if not _is_measured(mask)]
        canvases = [Canvas(first, zoom) for _ in range(max(len(masks), 1))]
        masks.sort(key=lambda item: not item[0].instances)
        for canvas, (field, mask) in zip(canvases, masks, strict=False):
            (self._draw_instances if field.instances else _draw_classes)(canvas, field, mask)
        for field, boxes in self._with(Role.BOXES):
            self._draw_boxes(canvases[0], field, Points.of([boxes], field.box_format).values)
        for _, points in self._with(Role.KEYPOINTS):
            # In poses a joint keeps its colour, which shows where a flip has put left and right.
            joints = np.broadcast_to(np.arange(points.shape[-2]), points.shape[:-1])
            canvases[0].points(points.reshape(-1, 2), list(map(colour_of, joints.ravel().tolist())))
        canvases += [Canvas(picture, zoom) for picture in later]
        return Tile([canvas.pixels for canvas in canvases], self._captions())

    def _pictures(self) -> list[Bytes]:
        marked, masks = self._with(Role.IMAGE, Role.RASTER, Role.FLOW), self._with(Role.MASK)
        size = (marked or masks)[0][1].shape[-2:]
        pictures = [
            stretched(value) if field.is_raster else as_picture(value, field.role is Role.FLOW)
            for field, value in marked
        ]
        values: dict[Path, Any] = {
            self._paths[field]: value if field.role is Role.PLAIN else Packed(value, field)
            for field, value in self._values.items()
        }
        pictures[:0] = [
            as_picture(value.reshape(-1, *size), False)
            for field, value in zip(infer_spec(values).fields, values.values(), strict=True)
            if field.role is Role.IMAGE and getattr(value, "shape", ())[-2:] == size
        ]
        measured = [as_picture(m.reshape(-1, *size), False) for _, m in masks if _is_measured(m)]
        if not pictures and len(measured) < len(masks):
            pictures = [np.full((*size, 3), _BACKDROP, np.uint8)]
        return pictures + measured

    def _labels(self, beside: Field) -> list[int] | None:
        """The class number of each of a field's objects, from the field beside it that has them."""
        parent, objects = self._paths[beside][:-1], len(self._values[beside])
        candidates = {
            path[-1]: value
            for field, value in self._with(Role.PLAIN)
            if (path := self._paths[field])[:-1] == parent
            and np.shape(value) == (objects,)
            and value.dtype.kind in "iu"
            and (isinstance(path[-1], int) or "label" in path[-1].lower())
        }
        labels = candidates.get("labels", next(iter(candidates.values()), None))
        return None if labels is None else list(labels.tolist())

    def _name(self, label: int) -> str:
        return self._classes[label] if 0 <= label < len(self._classes) else str(label)

    def _draw_boxes(self, canvas: Canvas, field: Field, corners: Array) -> None:
        """A box has the colour of its instance's mask, or else of its class."""
        labels = self._labels(field)
        by_class = labels and not any(sibling.instances for sibling in self._values)
        colours = list(map(colour_of, labels if labels and by_class else range(len(corners))))
        if field.role is Role.BOXES:
            for box, colour in zip(corners, colours, strict=True):
                canvas.box(box, colour)
        for box, colour, label in zip(corners, colours, labels or (), strict=False):
            canvas.tag(box, colour, self._name(label))

    def _draw_instances(self, canvas: Canvas, field: Field, masks: Array) -> None:
        numbers, corners = np.zeros(masks.shape[1:], np.intp), np.zeros((len(masks), 4))
        # Small ones go on top.
        for at in np.argsort(-np.count_nonzero(masks, axis=(1, 2)), kind="stable"):
            rows, columns = np.nonzero(masks[at])
            if len(rows):
                numbers[rows, columns] = at + 1
                corners[at] = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        canvas.regions(numbers, np.array([colour_of(at - 1) for at in range(len(masks) + 1)]))
        if not self._with(Role.BOXES):
            self._draw_boxes(canvas, field, corners)

    def _captions(self) -> list[tuple[str, int]]:
        names, texts = [], []
        is_one_text = sum(isinstance(value, str) for value in self._values.values()) == 1
        for field, value in self._with(Role.PLAIN):
            if field.is_label:
                names.append((self._name(int(value)) if value >= 0 else "(no label)", 1))
            elif isinstance(value, str):
                texts.append((value if is_one_text else f"{field.name}: {value}", _TEXT_LINES))
            elif isinstance(value, bytes):
                continue
            elif np.ndim(value) == 0:
                names.append((f"{field.name}: {_number(value)}", 1))
            elif np.ndim(value) == 1 and self._is_target(field):
                names.append((self._targets(field, value), _TARGET_LINES))
        return names + texts

    def _is_target(self, field: Field) -> bool:
        has_objects = any(f.instances or f.role is Role.BOXES for f in self._values)
        return field.name in TARGET_NAMES and not has_objects

    def _targets(self, field: Field, values: Array) -> str:
        if self._spec.label or len(values) != len(self._classes):
            return f"{field.name}: {', '.join(map(_number, values[:_MOST_NUMBERS]))}"
        named = zip(self._classes, values, strict=True)
        if np.isin(values, (0, 1)).all():
            return ", ".join(name for name, value in named if value) or "(no label)"
        return ", ".join(f"{name} {_number(value)}" for name, value in named)


def _number(value: Any) -> str:
    return f"{value:.4g}" if np.asarray(value).dtype.kind == "f" else str(value)


def _is_measured(mask: Array) -> bool:
    return mask.ndim == 2 and (mask.dtype.kind == "f" or len(np.unique(mask)) > _MOST_REGIONS)


def _draw_classes(canvas: Canvas, field: Field, mask: Array) -> None:
    """Zero is the background. A mask in colour keeps its colours."""
    planes = mask.reshape(-1, *mask.shape[-2:])
    if is_coloured := len(planes) >= 3:
        values = np.tensordot([1 << 16, 1 << 8, 1], planes[:3].astype(np.int64), 1)
    else:
        values = planes[0].astype(np.int64)
    distinct, codes = np.unique(values, return_inverse=True)
    colours = [
        (value >> 16 & 255, value >> 8 & 255, value & 255) if is_coloured else colour_of(value)
        for value in [0, *distinct.tolist()]
    ]
    canvas.regions((codes.reshape(values.shape) + 1) * (values != 0), np.array(colours))
