"""The fuzzer's targets among what is saved: coded videos, points, weights and loaders' states."""

import json
import struct
import tarfile

import numpy as np
import xxhash
import zstandard
from fuzzing_changes import EXTREMES, altered, altered_json, mutate, outcomes, pick
from making import ROOT

import forebay as fb
from forebay.data.codecs.points import BoxesCodec, KeypointsCodec
from forebay.loader.sampling.state import make_state, read_state
from forebay.media.video import packets, remux


def _video_member(ending):
    with tarfile.open(ROOT / "tests/fixtures/packets-v2.fb/shard-00000.tar") as tar:
        return tar.extractfile(next(m for m in tar if m.name.endswith(ending))).read()


def _sealed(head, body):
    return (xxhash.xxh3_64_intdigest(head + body) & 0xFFFFFFFF).to_bytes(4, "little") + head + body


def _spoiled_streams(random):
    """Mostly mutate a packet's header or the setup and seal it again, as a checksum guards each."""
    stream, parts = _video_member("fbvideo"), []
    while stream:
        stop = 15 + int.from_bytes(stream[4:8], "little")
        parts, stream = [*parts, (stream[4:15], stream[15:stop])], stream[stop:]
    while True:
        own = list(parts)
        at = 0 if random.random() < 0.5 else random.integers(len(own))
        head, body = own[at]
        if at == 0 and random.random() < 0.8:
            body = mutate(body, random, front=17)
            own[at] = len(body).to_bytes(4, "little") + head[4:], body
        else:
            own[at] = mutate(head, random), body
        data = b"".join(_sealed(*part) for part in own)
        yield np.frombuffer(mutate(data, random) if random.random() < 0.1 else data, np.uint8)


def _parsed(stream):
    if not (parsed := packets.parse(stream)):
        raise fb.errors.DataError("A checksum does not match.")
    return parsed


def video_packets(random, _):
    streams = _spoiled_streams(random)

    def attempt():
        setup, stored = _parsed(next(streams))
        list(packets.wanted_frames(packets.Decoder(setup), stored, [0, int(random.integers(3))]))

    return outcomes(attempt)


def video_times(random, _):
    streams, whole = _spoiled_streams(random), np.frombuffer(_video_member("fbvideo"), np.uint8)
    facts = json.loads(zstandard.decompress(_video_member("fbtimes")))

    def attempt():
        own = [pick(list(remux.ENDINGS), random), *facts[1:]]
        if random.random() < 0.3:
            stream, text = next(streams), json.dumps(own).encode()
        else:
            stream, text = whole, altered_json(own, random)
        remux.playable(*_parsed(stream), zstandard.compress(text))

    return outcomes(attempt)


def points(random, _):
    """Whatever row of the index is within a codec's bounds must be safe to read."""
    record = np.frombuffer(random.bytes(128), np.uint8)
    rows = [(BoxesCodec, [32, 48]), (KeypointsCodec, [32, 48, 3, 2, 3])]
    numbers = [*(number for number in EXTREMES if number < 2**63), *range(0, 130, 8), 2**30 - 1]

    def attempt():
        codec, row = pick(rows, random)
        field = codec.new_field("points")
        row = [pick(numbers, random) if random.random() < 0.3 else number for number in row]
        columns = dict(zip(codec.columns(field), np.array(row)[:, None], strict=True))
        columns["length"] = np.array([len(record)])
        for name, least, most in codec.bounds(field, columns.__getitem__):
            if not least <= columns[name] <= most:
                raise fb.errors.DataError(name)
        assert codec(field, columns).value(0, record).nbytes == row[1]

    return outcomes(attempt)


def checkpoint(random, work):
    from forebay.memory.weights.checkpoints import read_checkpoint

    header = {
        "__metadata__": {"format": "pt"},
        "weight": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "bias": {"dtype": "BF16", "shape": [], "data_offsets": [24, 26]},
        "none": {"dtype": "U8", "shape": [0, 2, 3], "data_offsets": [26, 26]},
    }
    index = {"weight_map": dict.fromkeys(["weight", "bias"], "whole.safetensors")}

    def safetensors(text):
        return struct.pack("<Q", len(text)) + text + bytes(26)

    (work / "whole.safetensors").write_bytes(safetensors(json.dumps(header).encode()))

    def attempt():
        if random.random() < 0.5:
            (path := work / "a.safetensors.index.json").write_bytes(altered_json(index, random))
        else:
            data = safetensors(altered_json(header, random))
            data = mutate(data, random, front=8) if random.random() < 0.1 else data
            (path := work / "a.safetensors").write_bytes(data)
        for tensor in read_checkpoint(path).values():
            assert tensor.load().nbytes == tensor.nbytes

    return outcomes(attempt)


def loader_state(random, _):
    saved = json.loads((ROOT / "tests/fixtures/loader-state-v3.json").read_text())["state"]
    sequence = {name: saved[name] for name in list(saved)[2:-2]}
    cases = [
        (sequence, None),
        (sequence | {"mix": None}, None),
        (sequence | {"shuffle": "rank_blocks"}, [2, 3]),
    ]

    def attempt():
        sequence, split = pick(cases, random)
        state = altered(make_state(sequence, 2, 4, split), random)
        epoch, position, _ = read_state(state, sequence)
        assert epoch >= 0
        assert 0 <= position <= sequence["epoch_size"]

    return outcomes(attempt)


TARGETS = (video_packets, video_times, points, checkpoint, loader_state)
