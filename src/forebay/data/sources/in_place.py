"""What the sources of files share for `copy=False`: their root, their order and their refusals."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash

from forebay._system.remote import Location
from forebay.data.codecs.flow import FlowCodec
from forebay.data.codecs.image_frames import ImageFramesCodec
from forebay.data.files.archive_paths import InArchive, origin_of, stretch_of
from forebay.data.files.origin import address, name_under, sourced
from forebay.data.files.refusal import NotInPlaceError, not_in_place
from forebay.data.sources.listing import Listing, read_source
from forebay.data.sources.options import Options
from forebay.data.spec import Field, Role
from forebay.data.strings import encode

VIDEO_IS_CHANGED = "A pack stores a video file in another form, from which it can read any clip"
FRAMES_ARE_CODED = "A pack stores flow and other arrays of frames in a compressed form"


def source_bytes(
    path: Location, offset: int = 0, size: int | None = None, *, in_place: bool
) -> bytes:
    """As `read_source`. For a pack in place, the bytes know where they lie."""
    data = read_source(path, offset, size)
    if not in_place:
        return bytes(data)
    return sourced(data, origin_of(path, offset, len(data), is_whole=size is None))


def check_fields(fields: Iterable[Field], options: Options) -> None:
    """Refuse `copy=False` for fields whose files a pack does not store as they are."""
    if options.in_place and (reason := _obstacle(fields)):
        raise not_in_place(reason)


def _obstacle(fields: Iterable[Field]) -> str | None:
    for field in fields:
        if field.codec == FlowCodec.name or (field.timed and field.role is Role.FLOW):
            return FRAMES_ARE_CODED
        if field.timed and field.codec != ImageFramesCodec.name:
            return VIDEO_IS_CHANGED
    return None


def in_folder(
    listing: Listing,
    fields: Sequence[Field],
    options: Options,
    folder: Location,
    names_of: Callable[[int], Iterable[str]],
) -> Listing:
    """Complete the listing of samples whose files `names_of` gives, as paths from `folder`."""
    if not options.in_place:
        return _for_a_copy(listing, fields, options, [folder])
    check_fields(fields, options)
    if not isinstance(folder, InArchive):
        return dataclasses.replace(listing, root=folder)
    archive, (file, start) = folder.archive, stretch_of(folder)
    seed = _stamp_of_place(file.name, start)
    stamps, places = listing.stamps.copy(), np.zeros(len(listing.stamps), np.int64)
    for index in range(len(stamps)):
        found = ((folder / name).number for name in names_of(index))
        if numbers := [number for number in found if number is not None]:
            rows = archive.members.rows[numbers]
            stamps[index] ^= xxhash.xxh3_64_intdigest(rows.tobytes(), seed) >> 1
            places[index] = rows[0, archive.position_column]
    return dataclasses.replace(listing, stamps=stamps, root=file.parent, places=places)


def in_folders(
    listing: Listing,
    fields: Sequence[Field],
    options: Options,
    names_in: Sequence[tuple[Location, Callable[[int], Iterable[str]]]],
) -> Listing:
    """As `in_folder`, for samples with files in several folders. The last one decides the order."""
    if not options.in_place:
        return _for_a_copy(listing, fields, options, [folder for folder, _ in names_in])
    holders = []
    for folder, names_of in names_in:
        listing = in_folder(listing, fields, options, folder, names_of)
        assert listing.root
        holders.append(listing.root)
    root = folder_above(holders)
    moved = _stamp_of_place("\0".join(prefix_under(root, holder) for holder in holders), 0)
    return dataclasses.replace(listing, stamps=listing.stamps ^ (moved >> 1), root=root)


def folder_above(folders: Iterable[Location]) -> Location:
    """The deepest folder that is or holds each of these."""
    return common_folder([folder / "_" for folder in folders])


def prefix_under(root: Location, folder: Location) -> str:
    """A folder's path from `root`: "" for `root` itself, or else ending in a slash."""
    return name_under(root, folder / "_").removesuffix("_")


def in_tars(
    listing: Listing,
    fields: Sequence[Field],
    options: Options,
    tars: list[Location],
    places_of: Callable[[int], tuple[int, bytes]],
) -> Listing:
    """Complete the listing of samples that are in the order of their tars.

    `places_of` gives the number of a sample's tar, and the offsets of its members there.
    """
    if not options.in_place:
        return _for_a_copy(listing, fields, options, tars)
    stretches = list(map(stretch_of, tars))
    root = common_folder([file for file, _ in stretches])
    seeds = [_stamp_of_place(name_under(root, file), start) for file, start in stretches]
    samples = len(listing.stamps)
    places = map(places_of, range(samples))
    moves = (xxhash.xxh3_64_intdigest(offsets, seeds[tar]) >> 1 for tar, offsets in places)
    stamps = listing.stamps ^ np.fromiter(moves, np.int64, samples)
    return dataclasses.replace(listing, stamps=stamps, root=root, places=np.arange(samples))


def _stamp_of_place(name: str, start: int) -> int:
    """Bytes that have only moved count as changed, because the pack refers to where they were."""
    return xxhash.xxh3_64_intdigest(encode(name), start)


def _for_a_copy(
    listing: Listing, fields: Sequence[Field], options: Options, holders: list[Location]
) -> Listing:
    """Note whether the samples could stay in place, for the error about a full disk."""
    try:
        for holder in holders:
            stretch_of(holder)
    except NotInPlaceError:
        return listing
    can_stay = options.resize is None and not _obstacle(fields)
    return dataclasses.replace(listing, could_stay_in_place=can_stay)


def common_folder(files: list[Location]) -> Location:
    """The deepest folder that holds all the files, or the first one's if they share none."""
    levels = zip(*(address(file).split("/")[:-1] for file in files), strict=False)
    shared = "/".join(names[0] for names in itertools.takewhile(lambda n: len(set(n)) == 1, levels))
    if isinstance(files[0], Path):
        return Path(shared or "/")
    folder = files[0].parent
    if isinstance(folder, InArchive) or shared.partition("://")[2].strip("/"):
        while len(address(folder)) > len(shared):
            folder = folder.parent
    return folder
