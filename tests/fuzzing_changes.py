"""The ways in which the fuzzer spoils an input."""

import copy
import json
import zlib

import numpy as np

import forebay as fb
from forebay.media.images import BadMediaError

EXTREMES = [0, 1, 2, 255, 511, 65535, 2**31, 2**32, 2**55, 2**63, -1, -2]
_ODD = [*EXTREMES, None, True, 1.5, "", "../x", "int64", "uint8", "image", [], {}, [[]]]
_ODDER = [*_ODD, 10**400, float("nan"), float("inf"), "7", "a\0", "\ud800", "x" * 300]
_WORDS = [b'"', b",", b":", b" ", b"\n", b"-", b"1e999", b"0", b"99999999999", b"nan", b"[", b"*a"]


def outcomes(attempt, *refusals):
    """For each call of `attempt`, whether it accepted its input."""
    while True:
        try:
            attempt()
        except (fb.ForebayError, BadMediaError, *refusals):
            yield False
        else:
            yield True


def pick(choices, random):
    return choices[random.integers(len(choices))]


def chunk(kind, body):
    """Of a PNG file."""
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def mutate(data, random, front=700):
    """A few changes, half of them in the first bytes, where the structure is."""
    data = bytearray(data)
    for _ in range(random.integers(1, 4)):
        at = int(
            random.integers(min(len(data), front if random.random() < 0.5 else len(data)) or 1)
        )
        match random.integers(8):
            case 0:
                del data[at : at + random.integers(1, 9)]
            case 1:
                data[at:at] = random.bytes(random.integers(1, 9))
            case 2 if random.random() < 0.3:
                del data[at:]
            case 3:
                data[at : at + 2] = bytes(random.choice([0, 1, 127, 255], 2).tolist())
            case _ if data:
                data[at] ^= 1 << random.integers(8)
    return bytes(data)


def mistype(data, random, words=_WORDS):
    if random.random() < 0.4:
        return mutate(data, random)
    at = int(random.integers(len(data)))
    return data[:at] + pick(words, random) + data[at + random.integers(3) :]


def _some_place(holder, random):
    while True:
        key = pick(list(holder) if isinstance(holder, dict) else range(len(holder)), random)
        if not (isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.85):
            return holder, key
        holder = holder[key]


def altered(document, random):
    """A copy of JSON's values, with one that is odd, missing or taken from another place."""
    document = copy.deepcopy(document)
    (holder, key), (other, its_key) = (_some_place(document, random) for _ in range(2))
    if (chance := random.random()) < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other[its_key] if chance < 0.3 else pick(_ODDER, random))
    return document


def altered_json(document, random):
    if random.random() < 0.25:
        return mistype(json.dumps(document).encode(), random, [*_WORDS, b"[" * 2000])
    return json.dumps(altered(document, random)).encode()


def scramble(random):
    """A change to one value of a manifest, or to one cell of an index."""

    def change(manifest, columns):
        if random.random() < 0.5:
            values = pick(list(columns.values()), random)
            number = pick(EXTREMES, random) if random.random() < 0.5 else int(random.integers(9000))
            values[random.integers(len(values))] = np.uint64(number % 2**64).astype(values.dtype)
        else:
            holder, key = _some_place(manifest, random)
            holder[key] = pick(_ODD, random)

    return change
