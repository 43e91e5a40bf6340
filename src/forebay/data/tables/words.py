"""Encode short text as the hashes of its words."""

import re
import unicodedata

import numpy as np
import xxhash

from forebay._system.arrays import Array

# Chinese and Japanese have no spaces, so there each character is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_MOST_CHARACTERS = 2000


def words_of(text: str) -> list[str]:
    """Return the distinct words of a text, in order."""
    plain = unicodedata.normalize("NFKC", text[:_MOST_CHARACTERS]).casefold()
    return list(dict.fromkeys(_WORD.findall(plain)))


def hashed(texts: list[str], count: int, buckets: int) -> Array:
    """For each text, its first `count` words as numbers from 1 to `buckets`, and then zeros.

    With a count of one, the whole text is one word.
    """
    numbers = np.zeros((len(texts), count), np.float32)
    for row, words in zip(numbers, map(words_of, texts), strict=True):
        words = [" ".join(words)] if count == 1 and words else words[:count]
        row[: len(words)] = [xxhash.xxh32_intdigest(word.encode()) % buckets + 1 for word in words]
    return numbers
