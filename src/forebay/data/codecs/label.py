from forebay._system.arrays import Bytes
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import Exported, Files, StoredCodec
from forebay.data.inference import TARGET_NAMES
from forebay.data.spec import Field

_SUFFIX = "cls"


class LabelCodec(StoredCodec):
    """A class number or -1, read from the index. The record has a copy for WebDataset."""

    name, is_label = "label", True

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return field.name in TARGET_NAMES

    @classmethod
    def columns(cls, field: Field) -> list[str]:
        return [field.name]

    @staticmethod
    def add(record: Record, label: int) -> None:
        if label >= 0:
            record.add(_SUFFIX, b"%d" % label)

    def value(self, index: int, record: Bytes) -> int:
        return int(self._store_columns[self.field.name].item(index))

    def export(self, sample: Exported) -> Files:
        """Export the label, unless the source was files, whose names or members already give it."""
        for ending, data in [] if sample.had_files else sample.members:
            if ending == _SUFFIX:
                yield f"{sample.key}.{ending}", data.tobytes()
