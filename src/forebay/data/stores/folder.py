import os

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.reading import File
from forebay._system.remote import Location, RemoteFile, Url
from forebay.data import split_names
from forebay.data.codecs.image import UnpackedImageCodec
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.record import MOST_FILE_BYTES
from forebay.data.files.folder_layouts import split_folders
from forebay.data.stores.image_files import image_spec, list_images
from forebay.data.stores.protocol import Extents, Readable, Store
from forebay.errors import DataError


class Folder(Store):
    """A folder of images that is read in place. Each file is one record, with no checksum."""

    is_packed = False

    def __init__(self, path: Location, exif_rotate: bool = True) -> None:
        split_folders(path, None)  # This raises if there are several.
        self._keys, sizes, _, self._labels, self.classes = list_images(path)
        folders = {key.rpartition("/")[0] for key in self._keys}
        split_names.choose(split_names.of_nested_folders(folders).values(), None, path)
        self.path, self.spec = path.absolute(), image_spec(exif_rotate)
        image, label = self.spec.fields
        self.file_sizes = sizes = np.ascontiguousarray(sizes)
        self.nbytes, self.longest_record = int(sizes.sum()), int(sizes.max())
        if self.longest_record > MOST_FILE_BYTES:
            largest = path / self._keys[int(sizes.argmax())]
            raise DataError(f"{largest} is larger than the limit of 2 GiB.")
        self.codecs = [
            UnpackedImageCodec(image, self.path, sizes),
            LabelCodec(label, {label.name: self._labels}),
        ]
        hashed = self._keys.data, sizes, self._labels
        self.index_bytes = self._keys.offsets.nbytes + sum(values.nbytes for values in hashed)
        state = xxhash.xxh3_64()
        for values in hashed:
            state.update(values.tobytes())
        self.identity = state.hexdigest()

    def __len__(self) -> int:
        return len(self.file_sizes)

    @property
    def labels(self) -> Array:
        return self._labels

    def key(self, index: int) -> str:
        return self._keys[index]

    def describe_sample(self, index: int) -> str:
        return str(self.path / self.key(index))

    def extents(self, indices: Array) -> Extents:
        offsets = np.zeros(len(indices), np.int64)
        return Extents(indices.astype(np.int64), offsets, self.file_sizes[indices].astype(np.int64))

    def open_file(self, number: int) -> Readable:
        if isinstance(self.path, Url):
            return RemoteFile(self.path / self.key(number), int(self.file_sizes[number]))
        return File(os.path.join(self.path, self.key(number)))
