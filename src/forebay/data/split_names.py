"""Decide which names of files and folders stand for splits, and which of them `split=` chooses.

A split's name is the word that marks it, in lower case: `train` for `adult_train.csv`, for
`Train/` and for `train2017/`. Any such word in a file's name counts. Folders are also the names of
classes, such as `train` and `test_tube`, so they count only if they differ in that word alone.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from forebay._credentials import redacted
from forebay._system.terminal import some
from forebay.errors import DataError, UsageError

ALL = "all"

_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_WORDS = {*_SPELLINGS, *_SPELLINGS.values(), "dev", "eval", "evaluation", "trainval", "holdout"}
_WORDS |= {"unlabeled", "unlabelled"}
_FILLERS = {"set", "split", "data", "dataset", "image", "images", "img", "imgs", "videos"}
_FILLERS |= {"public", "private"}
_COLUMNS = {"split", "splits", "subset", "set", "partition", "usage", "phase", "dataset", "fold"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_JOINED = re.compile(r"(train|training|val|valid|test|testing|dev)(set|data|images)")
_HUB_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}[^/]*")


def _words(text: str) -> list[str]:
    words = map(str.lower, _WORD.findall(text))
    return [joined[1] if (joined := _JOINED.fullmatch(word)) else word for word in words]


def is_split_column(name: str) -> bool:
    """Whether a column with this name may say which split each row is in."""
    words = _words(name)
    return "".join(words) in _COLUMNS or "split" in words or words == ["train", "test"]


def _marks(path: str) -> list[str]:
    """The words for splits in a path. A partition such as vehicle=train has none."""
    parts = (p for p in path.split("/") if "=" not in p or is_split_column(p.partition("=")[0]))
    return list(dict.fromkeys(word for part in parts for word in _words(part) if word in _WORDS))


def split_in(name: str) -> str:
    """The split that one name stands for, or "" if it stands for none."""
    return "_".join(_marks(name))


def usual_spelling(split: str) -> str:
    """One spelling for all that mean the same split, such as "val" for "Validation"."""
    return _SPELLINGS.get(split.lower(), split.lower())


def of_files(paths: Sequence[str]) -> list[str]:
    """The split of each file, or "". Folders above the one that holds them all are ignored."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    depths = [len(set(level)) == 1 for level in levels]
    shared = [*depths, False].index(False)
    marks = [_marks("/".join(path.split("/")[shared:])) for path in paths]
    if not any(marks):
        return [split_in(path.split("/")[shared - 1]) if shared else "" for path in paths]
    # In speed_test_train.csv and speed_test_val.csv, "test" is a part of the dataset's name.
    common = set(marks[0]).intersection(*marks)
    names = ["_".join([word for word in words if word not in common] or words) for words in marks]
    # The Hugging Face Hub starts a shard's name with its split, which may be any word.
    shards = map(_HUB_SHARD.fullmatch, paths)
    return [
        shard[1].lower() if shard and (not name or shard[1].lower().startswith(name)) else name
        for name, shard in zip(names, shards, strict=True)
    ]


def of_folders(names: Iterable[str], *, lone: bool = False) -> dict[str, str]:
    """The split of each of these sibling folders that is one. With `lone`, one split is enough."""
    alike = defaultdict[tuple[str, ...], dict[str, str]](dict)
    for name in names:
        if split := split_in(name):
            rest = (word for word in _words(name) if word not in _WORDS and word not in _FILLERS)
            alike[tuple(rest)][name] = split
    groups = [group for group in alike.values() if len(set(group.values())) > 1]
    found = {name: split for group in groups for name, split in group.items()}
    return found or (alike[()] if lone else {})


def of_nested_folders(folders: Collection[str]) -> dict[str, str]:
    """The split of each path such as cat/train, from the first of its folders that is a split."""
    children = defaultdict[tuple[str, ...], set[str]](set)
    paths = {folder: tuple(folder.split("/")) for folder in folders}
    for parts in paths.values():
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    # A class with no test images has a lone train folder, so all parents of one depth are pooled.
    by_depth = defaultdict[int, dict[str, str]](dict)
    for parent, names in children.items():
        by_depth[len(parent)] |= of_folders(names)
    return {
        folder: next((by_depth[at][name] for at, name in enumerate(ps) if name in by_depth[at]), "")
        for folder, ps in paths.items()
    }


def of_cells(cells: Collection[str]) -> dict[str, str]:
    """The split for each different cell of a column. Empty if the cells are not splits."""
    if not (splits := of_folders(cells, lone=len(cells) == 1)):
        return {}
    # The phases of a project, such as design, dev, test and release, have no training split.
    has_training = any(split.startswith("train") for split in splits.values())
    if not has_training and 2 * len(splits) <= len(cells):
        return {}
    return {cell: cell.strip().lower() for cell in cells}


def choose(
    names: Iterable[str], split: str | None, source: object, example: object = ""
) -> set[str]:
    """Which of a source's splits to take. "" stands for the samples that are in no split.

    Raises if there are several and `split` is `None`, or if the source lacks that split. `example`
    is the path of one split, for the error.
    """
    present = set(names)
    splits = sorted(present - {""})
    title = redacted(str(source))
    if split is None and len(splits) > 1:
        usual = next((name for name in splits if usual_spelling(name) == "train"), splits[0])
        by_path = f" Or give the path of one, such as {example}." if example else ""
        raise DataError(
            f"{title} holds the splits {some(splits, shown=10)}.\nChoose one when packing, as in "
            f'split="{usual}", or join them with split="{ALL}".{by_path}'
        )
    if split is None or (split == ALL and ALL not in present):
        return present
    return {_named(part.strip(), splits, title) for part in split.split("+")}


def _named(split: str, splits: list[str], title: str) -> str:
    if split in splits:
        return split
    wanted = usual_spelling(split)
    found = [name for name in splits if usual_spelling(name) == wanted]
    # Where there is no training split, "dev" is often the data to train on.
    if not found and wanted in ("val", "dev") and "train" in map(usual_spelling, splits):
        found = [name for name in splits if usual_spelling(name) in ("val", "dev")]
    if len(found) == 1:
        return found[0]
    if not splits:
        raise UsageError(f"{title} has no splits, so {split!r} cannot be chosen. Leave out split=.")
    problem = (
        f"has several splits that {split!r} could mean" if found else f"has no split {split!r}"
    )
    raise UsageError(f"{title} {problem}.\nGive split= one of {some(splits, shown=10)}.")


def chosen_files(paths: Sequence[object], split: str | None, source: object) -> list[int]:
    """The indices of the files in `split`. Without `split`, a Python list is taken as it is."""
    if split is None and isinstance(source, list):
        return list(range(len(paths)))
    names = of_files([str(path).partition("?")[0].replace("\\", "/") for path in paths])
    kept = choose(names, split, "The list of files" if isinstance(source, list) else source)
    return [index for index, name in enumerate(names) if name in kept]
