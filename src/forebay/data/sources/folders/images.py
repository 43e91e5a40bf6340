import copy
import dataclasses
from typing import Self

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay.data.codecs.catalogue import add_picture
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.preparing import prepare_image
from forebay.data.codecs.record import Record
from forebay.data.sources import raster_values
from forebay.data.sources.in_place import in_folder, source_bytes
from forebay.data.sources.listing import Listing
from forebay.data.sources.options import Options
from forebay.data.spec import Spec
from forebay.data.stores.image_files import image_spec, list_images
from forebay.data.suffixes import suffix_of


class FolderSource:
    """A source whose samples are named by their paths under one folder."""

    _root: Location
    _options: Options
    listing: Listing

    def only(self, samples: Array) -> Self:
        part = copy.copy(self)
        part._root, part.listing = self._root.absolute(), self.listing.only(samples)
        part._options = dataclasses.replace(self._options, labels=None)
        return part

    def describe_sample(self, index: int) -> str:
        return str(self._root / self.listing.keys[index])


class ImageFolder(FolderSource):
    """A source over the images under a folder, usually with a subfolder for each class."""

    kind = "images"

    def __init__(self, root: Location, options: Options) -> None:
        options.allow("A folder of images", "resize", "labels", "classes", "exif_rotate")
        self._root, self._options = root, options
        self.spec = image_spec(options.upright)
        listing = Listing(*list_images(root, options.labels, options.classes))
        keys, (_, label) = listing.keys, self.spec.fields
        keeps_images = options.in_place or options.exif_rotate
        if not keeps_images and (raster := raster_values.field_of_folder("x", root, keys)):
            self.spec = Spec((raster, label))
        self.listing = in_folder(listing, self.spec.fields, options, root, lambda at: [keys[at]])

    def build(self, index: int, record: Record) -> None:
        key = self.listing.keys[index]
        if (field := self.spec.fields[0]).is_raster:
            raster = raster_values.in_file(self._root / key)
            raster_values.add(record, field, raster, self._options.resize)
            LabelCodec.add(record, self.listing.labels[index])
            return
        data = source_bytes(self._root / key, in_place=self.listing.in_place)
        image = prepare_image(data, self._options.resize, self._options.upright, field.tiled)
        add_picture(record, field, suffix_of(key), image)
        LabelCodec.add(record, self.listing.labels[index])
