"""`fb.pack(..., tokenizer=)`. The tokenizer has a token for each byte, and merges " w"."""

import gzip
import json
import pickle
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from making import ROOT
from tokenizing import BODY, CLOSED, HEADER, MARKED, PLAIN, TOOLS, tiny_tokenizer

import forebay as fb
from forebay.data.packing import shards
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.data.sources.text.encoder import Encoder
from forebay.data.stores.token_fields import TokenFields
from forebay.data.stores.token_places import read_tokens
from forebay.data.summary import summarise
from forebay.errors import DataError, UsageError

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def shown(data, tokenizer):
    """Each sample's text, with brackets around what is trained."""
    texts = []
    for sample in data:
        ids, labels = sample["input_ids"], sample["labels"]
        assert ids.dtype == labels.dtype == np.int64
        assert ((labels == ids) | (labels == -100)).all()
        cuts = np.flatnonzero(np.diff(labels == -100)) + 1
        parts = zip(np.split(ids, cuts), np.split(labels, cuts), strict=True)
        texts.append(
            "".join(("{}" if y[0] < 0 else "«{}»").format(tokenizer.decode(x)) for x, y in parts)
        )
    return texts


def packed(rows, tmp_path, tokenizer=None, **options):
    tokenizer = tiny_tokenizer() if tokenizer is None else tokenizer
    folder = tmp_path / f"{len(list(tmp_path.iterdir()))}.fb"
    return shown(fb.pack(rows, folder, tokenizer=tokenizer, **options), tokenizer)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("around", ["<s> $A", "<s> $A </s>"])
def test_text_and_completions_have_one_bos_and_one_eos(tmp_path, around):
    rows = [{"text": "é"}, {"text": "<s>b</s>"}]
    rows += [{"prompt": "hi ", "completion": text} for text in ("you", "world", "")]
    assert packed(rows, tmp_path, tiny_tokenizer(around=around)) == [
        "«<s>é</s>»",
        "«<s>b</s>»",
        "<s>hi «you</s>»",
        "<s>hi« world</s>»",
        "<s>hi «</s>»",
    ]


@pytest.mark.parametrize("template", [PLAIN, MARKED, TOOLS + HEADER + BODY + "{% endfor %}"])
def test_only_the_assistant_is_trained(tmp_path, template):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    shared = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]
    rows = [
        {"messages": chat("s a", "u a", "a a", "u <turn>assistant:é", "a é", "u bye")},
        {"messages": [*chat("u q"), call, *chat("t 1", "a one")], "tools": '[{"name": "f"}]'},
        {"conversations": shared, "prompt": "q"},
        {"messages": chat("a first")},
    ]
    assert packed(rows, tmp_path, tiny_tokenizer(template)) == [
        "<s><turn>system:a<end><turn>user:a<end><turn>assistant:«a<end>»"
        "<turn>user:<turn>assistant:é<end><turn>assistant:«é<end>»<turn>user:bye<end>",
        '<s>[{"name": "f"}]<turn>user:q<end><turn>assistant:«[{"name": "f"}]<end>»'
        "<turn>tool:1<end><turn>assistant:«one<end>»",
        "<s><turn>user:q<end><turn>assistant:«r<end>»",
        "<s><turn>assistant:«first<end>»",
    ]


def test_random_chats_get_the_labels_that_marks_give(tmp_path):
    rng = np.random.default_rng(0)
    words = ["a", " ", "w", "assistant", "\n", "日", "<end>", ":"]
    rows = [
        {"messages": chat(*(f"{r} {''.join(rng.choice(words, rng.integers(9)))}" for r in roles))}
        for roles in rng.choice(["ua", "suaua", "uaau", "uatata"], 60)
    ]
    marked = tiny_tokenizer(MARKED)
    data = fb.pack(rows, tmp_path / "p", tokenizer=tiny_tokenizer())
    for row, sample in zip(rows, data, strict=True):
        want = marked.apply_chat_template(row["messages"], return_assistant_tokens_mask=True)
        assert sample["input_ids"].tolist() == want["input_ids"]
        assert (sample["labels"] != -100).tolist() == want["assistant_masks"]


def test_a_prompt_of_messages_is_not_trained(tmp_path):
    row = {"prompt": chat("u q", "a r", "u s"), "completion": chat("a t")}
    assert packed([row], tmp_path)[0].endswith("r<end><turn>user:s<end><turn>assistant:«t<end>»")


def test_a_template_may_close_the_last_turn_in_its_own_way(tmp_path):
    (text,) = packed(
        [{"messages": chat("u q", "a r", "u s", "a t")}], tmp_path, tiny_tokenizer(CLOSED)
    )
    assert text.endswith("assistant:«r<end>»<turn>user:s<end><turn>assistant:«t<end></s>»")


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | length }}" + PLAIN,
        PLAIN.replace("if add_generation_prompt", "if true"),
        PLAIN.replace("in messages", "in messages | reverse"),
        PLAIN.replace("m.content", "m.content if m.role == 'user' or loop.last else ''"),
    ],
)
def test_a_template_that_hides_the_turns_raises(tmp_path, template):
    rows = [{"messages": chat("u one", "a two", "u three", "a four")}]
    with pytest.raises(DataError, match=r"Sample 0 .*cannot be found.*generation"):
        packed(rows, tmp_path, tiny_tokenizer(template))


def test_ambiguous_columns_raise_until_fields_chooses(tmp_path):
    rows = [{"text": "t", "messages": chat("u q", "a r"), "system": "s", "body": "b"}]
    with pytest.raises(UsageError, match="both text and messages"):
        packed(rows, tmp_path, on_error="skip")
    with pytest.raises(UsageError, match="column system"):
        packed([rows[0] | {"text": None}], tmp_path)
    assert packed(rows, tmp_path, fields={"text": "body"}) == ["«<s>b</s>»"]
    assert packed(rows, tmp_path, fields=["messages", "system"])[0].startswith("<s><turn>system:s")
    with pytest.raises(UsageError, match="no chat template"):
        packed(rows, tmp_path, tiny_tokenizer(None), fields=["messages"])
    with pytest.raises(UsageError, match="cannot take resize"):
        packed(rows, tmp_path, resize=8)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"text": ', "not JSON"),
        ('{"text": 3}', "a int as its text"),
        ('{"text": "\\ud800"}', "half of a character"),
        ('{"body": "x"}', r"columns \(body\)"),
        (json.dumps({"messages": chat("u q")}), "no message of the assistant"),
        (json.dumps({"messages": [{"role": "bot", "content": "x"}]}), "role 'bot'"),
        (json.dumps({"messages": [chat("a r")[0] | {"weight": 0}]}), "weight 0"),
        ('{"input_ids": [5, 6], "labels": [6, 7]}', "neither its input_ids"),
    ],
)
def test_bad_rows_follow_on_error(tmp_path, line, problem):
    (path := tmp_path / "rows.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n{{"text": "b"}}')
    with pytest.raises(DataError, match=f"Line 3 of .*rows.jsonl .*{problem}"):
        packed(path, tmp_path)
    with pytest.warns(UserWarning, match="1 bad sample"):
        assert packed(path, tmp_path, on_error="skip") == ["«<s>a</s>»", "«<s>b</s>»"]


def test_an_eos_that_the_tokenizer_puts_first_does_not_cost_the_last_token(tmp_path):
    tokenizer = tiny_tokenizer(around="</s> $A", bos_token="</s>")
    rows = [{"text": "ab"}, {"prompt": "ab", "completion": "c"}]
    data = fb.pack(rows, tmp_path / "opt.fb", tokenizer=tokenizer)
    assert shown(data, tokenizer) == ["«</s>ab</s>»", "</s>ab«c</s>»"]


@pytest.mark.filterwarnings("ignore:This sequence already has")
def test_an_eos_that_the_tokenizer_does_not_repeat_is_kept(tmp_path):
    tokenizer, rows = transformers.ByT5Tokenizer(), [{"prompt": "ab", "completion": "c"}]
    assert shown(fb.pack(rows, tmp_path / "t5.fb", tokenizer=tokenizer), tokenizer) == ["ab«c</s>»"]


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_lines_may_be_saved_in_any_usual_way(tmp_path, encoding, ending):
    text = '\ufeff{"text": "Å\u2028😀"}' + 2 * ending + '{"text": "b"}'
    (path := tmp_path / "rows.jsonl").write_bytes(text.encode(encoding))
    assert packed(path, tmp_path) == ["«<s>Å\u2028😀</s>»", "«<s>b</s>»"]
    path.write_bytes(text.encode(encoding)[:-1])
    with pytest.raises(DataError, match=r"Line 3 of|damaged UTF-16"):
        packed(path, tmp_path)


def test_every_kind_of_source_gives_the_same_samples(tmp_path):
    datasets = pytest.importorskip("datasets")
    calls = [{"name": "f", "arguments": {key: 1}} for key in "xy"]
    rows = [{"messages": [*chat("u q"), chat("a r")[0] | {"tool_calls": [c]}]} for c in calls]
    want, table = packed(rows, tmp_path), pa.Table.from_pylist(rows)
    (folder := tmp_path / "splits").mkdir()
    (folder / "train-0.jsonl.gz").write_bytes(gzip.compress(lines(rows[:1]).encode()))
    (folder / "train-1.jsonl.zst").write_bytes(pa.compress(lines(rows[1:]).encode(), "zstd", True))
    (folder / "test.jsonl").write_text(lines([{"text": "held out"}]))
    pa.parquet.write_table(table, tmp_path / "rows.parquet")
    dataset = datasets.Dataset(table)
    for source in (folder / "train-*", tmp_path / "rows.parquet", dataset, iter(rows)):
        assert packed(source, tmp_path) == want
    for source in (folder, datasets.DatasetDict(train=dataset, test=dataset.select([0]))):
        assert packed(source, tmp_path, split="train") == want
        with pytest.raises(DataError, match="holds the splits"):
            packed(source, tmp_path)
    with ThreadPoolExecutor(1) as executor:
        assert packed(rows, tmp_path, executor=executor) == want


def test_a_frame_with_input_ids_needs_no_tokenizer(tmp_path):
    ids = [[1, 2, 3], [70_000, 5]]
    data = fb.pack(pytest.importorskip("pandas").DataFrame({"input_ids": ids}), tmp_path / "ids.fb")
    assert [sample["input_ids"].tolist() for sample in data] == ids
    assert data.sizes.tolist() == [3, 2]


def test_a_stopped_run_tokenizes_only_what_is_missing(tmp_path, monkeypatch):
    rows, encode, seen = [{"text": str(n)} for n in range(200)], Encoder.encode, []
    monkeypatch.setattr(shards, "_SMALLEST", 1 << 16)

    def counted(self, examples):
        if len(seen) >= most:
            raise KeyboardInterrupt
        seen.extend(examples)
        return encode(self, examples)

    monkeypatch.setattr(Encoder, "encode", counted)
    most = 100
    with pytest.raises(KeyboardInterrupt):
        fb.pack(rows, tmp_path / "p", tokenizer=tiny_tokenizer(), workers=1)
    most = 1000
    for _ in range(2):
        data = fb.pack(rows, tmp_path / "p", tokenizer=tiny_tokenizer())
        assert len(seen) == 200
    assert shown(data, tiny_tokenizer()) == [f"«<s>{n}</s>»" for n in range(200)]
    for other in (tiny_tokenizer(MARKED), tiny_tokenizer(around="$A")):
        with pytest.raises(UsageError, match="other options"):
            fb.pack(rows, tmp_path / "p", tokenizer=other)


def test_the_pack_is_compact_and_works_with_every_tool(tmp_path):
    rows = [{"prompt": "p" * n, "completion": "c" * 300} for n in range(40)]
    tiny_tokenizer(pad_token="<end>").save_pretrained(tmp_path / "tokenizer")
    data = fb.pack(rows, pack := tmp_path / "p", tokenizer=tmp_path / "tokenizer")
    assert data.sizes.tolist() == [302 + n for n in range(40)]
    assert data.nbytes < 3 * data.sizes.sum()
    assert summarise(data._store)["pad_id"] == 3
    with tarfile.open(shard := pack / "shard-00000.tar") as tar:
        assert tar.getnames() == ["000000000.fbtokens"]
    unpack(data._store, tmp_path / "out")
    assert np.load(tmp_path / "out/2.labels.npy")[:4].tolist() == [-100] * 3 + [
        data[0]["labels"][1]
    ]
    rest, held = pickle.loads(pickle.dumps(data)).split(0.25)
    assert sorted(fb.concat([held, rest]).sizes) == data.sizes.tolist()
    (other := tiny_tokenizer()).add_tokens([f"new{n}" for n in range(1 << 16)])
    wide = fb.pack([{"text": "new65535"}], tmp_path / "wide", tokenizer=other)
    assert wide[0]["input_ids"].tolist() == [0, 261 + 65535, 1]
    with pytest.raises(UsageError, match="different tokenizers"):
        fb.concat([data, wide])
    assert verify(pack) == (40, [])
    content = bytearray(shard.read_bytes())
    content[600] ^= 1
    shard.write_bytes(content)
    assert len(verify(pack)[1]) == 1


def by_kernel(data, first=0):
    places = TokenFields(data._store).places(np.arange(len(data)))
    for index, place in enumerate(places):
        out = np.zeros((3, place[0] - first), np.int64)
        yield read_tokens(data._store.read(index), place, first, *out) and out.tolist()


@pytest.mark.parametrize("lengths", [(3, 20, 9), (4, 4, 4)])
@pytest.mark.parametrize("kind", ["int16", "uint16", "int32", "jsonl", "parquet", "tokenizer"])
def test_the_kernel_reads_tokens_from_any_source(tmp_path, kind, lengths):
    ids = [list(range(250 - n, 250)) for n in lengths]
    rows = [{"input_ids": x, "labels": [-100, -100, *x[2:]]} for x in ids]
    source, want = (
        rows,
        [[r["input_ids"][1:], r["labels"][1:], [1] * (len(r["labels"]) - 1)] for r in rows],
    )
    if kind == "jsonl":
        (source := tmp_path / "rows.jsonl").write_text(lines(rows))
    elif kind == "parquet":
        pa.parquet.write_table(pa.Table.from_pylist(rows), source := tmp_path / "rows.parquet")
    elif kind != "tokenizer":
        source = [
            {"input_ids": np.array(x, kind), "completion_mask": np.arange(len(x)) > 1} for x in ids
        ]
    tokenizer = tiny_tokenizer() if kind == "tokenizer" else None
    data = fb.pack(source, tmp_path / "p", tokenizer=tokenizer)
    assert data.sizes.tolist() == list(lengths)
    assert list(by_kernel(data, 1)) == want
    assert list(by_kernel(fb.concat([data.subset([2]), data]), 1)) == [want[2], *want]


def test_the_kernel_refuses_labels_of_another_length(tmp_path):
    rows = [{"input_ids": [1, 2], "labels": y} for y in ([1, 2], [1], [1.0, 2.0], [[1, 2]])]
    assert list(map(bool, by_kernel(fb.pack(rows, tmp_path / "p")))) == [True, False, False, False]


def test_stored_packs_of_tokens_open():
    data = fb.open(ROOT / "tests/fixtures/tokens-v3.fb")
    assert shown(data, tiny_tokenizer()) == ["«<s>a text</s>»", "<s>to be «or not</s>»"]
    assert TokenFields(data._store).pad_id == 1
    older = fb.open(ROOT / "tests/fixtures/token-arrays-v1.fb")
    assert older.sizes.tolist() == [3, 1]
    assert list(by_kernel(older)) == [[[5, 6, 7], [5, 6, 7], [1, 1, 1]], [[8], [8], [1]]]


def test_an_update_keeps_the_tokens_of_texts_that_have_moved(tmp_path):
    tokenizer, rows = tiny_tokenizer(), [{"text": f"text {n} " * 20} for n in range(20)]
    fb.pack(rows, pack := tmp_path / "pack", tokenizer=tokenizer)
    rows = [{"text": "new"}, *rows[2:]]
    data = fb.pack(rows, pack, tokenizer=tokenizer, update=True)
    assert shown(data, tokenizer) == shown(
        fb.pack(rows, tmp_path / "fresh", tokenizer=tokenizer), tokenizer
    )
    assert np.bincount(data._store.columns["shard"]).tolist() == [18, 1]
    assert verify(pack) == (19, [])
