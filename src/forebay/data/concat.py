"""`fb.concat`, and the checks that datasets can be joined."""

import os
from collections.abc import Iterable, Mapping

from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.attached import AttachedCodec
from forebay.data.codecs.row import RowCodec
from forebay.data.dataset import Dataset, as_dataset
from forebay.data.spec import Field, Role
from forebay.data.stores.concat import class_numbers, join
from forebay.data.stores.protocol import Store
from forebay.data.stores.rows import table_of
from forebay.errors import UsageError


def concat(parts: Iterable[Dataset]) -> Dataset:
    """Concatenate several datasets into one, without copying any samples.

        both = fb.concat([photos, drawings])
        loader = fb.Loader(both, 256, shuffle=True, mix=[0.7, 0.3])

    The datasets must have matching fields. Classes are merged by name: those of the first dataset
    keep their numbers, and the others are numbered in order of appearance.
    """
    is_wrong_type = isinstance(parts, Dataset | Mapping | set | str | os.PathLike)
    if is_wrong_type or not isinstance(parts, Iterable):
        raise UsageError("fb.concat takes a list of datasets: fb.concat([a, b]).")
    joined = []
    for number, given in enumerate(parts):
        if (data := as_dataset(given)) is None:
            remedy = "Open it with fb.open" if isinstance(given, str | os.PathLike) else "Pack it"
            raise UsageError(
                f"Part {number} is a {type(given).__name__}, and fb.concat joins only forebay's "
                f"Datasets. {remedy} first."
            )
        joined.append(data._part)
        _check_alike(joined[0].store, data._store, number)
    if not joined:
        raise UsageError("fb.concat needs at least one dataset.")
    return Dataset(join(joined))


def _check_alike(first: Store, later: Store, number: int) -> None:
    expected, actual = _kinds(first), _kinds(later)
    is_named = first.spec.named
    is_order_wrong = not is_named and list(expected) != list(actual)
    if is_named != later.spec.named or expected != actual or is_order_wrong:
        raise UsageError(
            "fb.concat needs parts with like fields.\n"
            f"  Part 0, {first.origin}, has {_describe(first)}\n"
            f"  Part {number}, {later.origin}, has {_describe(later)}\n"
            "Pack them with the same fields, or load each with a loader of its own."
        )
    both = f"Part 0, {first.origin}, and part {number}, {later.origin},"
    if getattr(table_of(first), "spec", None) != getattr(table_of(later), "spec", None):
        raise UsageError(
            f"{both} do not encode their features alike, so one number would mean two things.\n"
            "Pack one table with like= the other's pack."
        )
    if len({field.vocabulary for field in (*first.spec.fields, *later.spec.fields)} - {""}) > 1:
        raise UsageError(
            f"{both} were packed with different tokenizers, so one id would mean two things.\n"
            "Pack them with the same tokenizer."
        )
    pairs = [{f.name: f.flip_pairs for f in store.spec.fields} for store in (first, later)]
    is_by_class = any(len(field_pairs) > 1 for field_pairs in pairs[0].values())
    if pairs[0] != pairs[1] or (is_by_class and first.classes != later.classes):
        raise UsageError(
            f"{both} do not have the same left and right keypoints, so a flip would swap the wrong "
            "ones in one of them.\n"
            "Pack them with the same flip_pairs, or from COCO files with the same categories."
        )
    # With no class number to change, the names are those of a vector's entries.
    if not (class_numbers(first) and class_numbers(later)) and first.classes != later.classes:
        raise UsageError(
            f"Part 0, {first.origin}, names its targets {first.classes!r:.300}, and part {number}, "
            f"{later.origin}, {later.classes!r:.300}.\n"
            "Pack them with the same classes, in the same order."
        )


def _kinds(store: Store) -> dict[str, str]:
    return {field.name: _kind(field) for field in store.spec.fields}


def _kind(field: Field) -> str:
    """Describe the value that the user gets from a field, however it is stored."""
    if field.is_label:
        return "class number"
    if field.codec in (RowCodec.name, AttachedCodec.name):
        origin = " from with_field" if field.codec == AttachedCodec.name else ""
        return RowCodec.describe(field) + origin
    if field.role is Role.PLAIN:
        return "array of any shape" if field.codec == ArrayCodec.name else field.codec
    if field.timed:
        kind = "flow" if field.role is Role.FLOW else "video"
        return f"{kind} of {RowCodec.describe(field)} frames"
    if field.role is Role.RASTER:
        return f"raster of {RowCodec.describe(field)} pixels"
    if field.role is Role.BOXES:
        return f"{field.box_format} boxes"
    return "instance masks" if field.instances else str(field.role)


def _describe(store: Store) -> str:
    fields = ", ".join(f"{name}: {kind}" for name, kind in _kinds(store).items())
    return f"{{{fields}}}" if store.spec.named else f"({fields})"
