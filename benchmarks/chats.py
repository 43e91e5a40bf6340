"""Loading tokenized chats, beside `datasets` with a `DataLoader` and a padding collator.

The peer is given the very batches that forebay formed, so both pad and deliver the same tokens.
"""

import itertools
from functools import partial

import harness
import numpy as np
from harness import WORK, alternate, isolated, rate, report_ratio, steady_rate

import forebay as fb

CHATS, VOCABULARY, LONGEST = 20_000, 32_000, 2048
PACK, ARROW = WORK / "chats.fb", WORK / "chats.arrow"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }} end {% endgeneration %}"
    "{% else %}{{ message.content }} end {% endif %}{% endfor %}"
)


def words():
    return ["pad", "end", "user", "assistant", *(f"w{n}" for n in range(VOCABULARY - 4))]


def tokenizer():
    import tokenizers
    import transformers

    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words())}, "pad")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="pad", eos_token="end", chat_template=TEMPLATE
    )


def write_data():
    """Chats whose lengths are log-normal with a median of 180 tokens, as a pack and as Arrow."""
    import datasets

    rng, known = np.random.default_rng(0), np.array(words()[4:], object)
    chats = []
    for length in rng.lognormal(np.log(180), 0.9, CHATS).clip(8, LONGEST).astype(int):
        turns = np.split(rng.choice(known, length - 4), [length // 3])
        roles = zip(("user", "assistant"), turns, strict=True)
        chats.append([{"role": role, "content": " ".join(turn)} for role, turn in roles])
    data = fb.pack(datasets.Dataset.from_dict({"messages": chats}), PACK, tokenizer=tokenizer())
    samples = [data[index] for index in range(CHATS)]
    columns = {name: [sample[name].astype(np.int32) for sample in samples] for name in samples[0]}
    datasets.Dataset.from_dict(columns).save_to_disk(aside := ARROW.with_suffix(".partial"))
    aside.rename(ARROW)


def forebay_rate(options):
    with fb.Loader(PACK, shuffle=True, **options) as loader:
        steps = rate(lambda: (1 for _ in loader))
        return steps * CHATS / len(loader)


def pad_by_hand(samples):
    import torch

    shape = len(samples), max(len(sample["input_ids"]) for sample in samples)
    ids, labels, mask = np.zeros(shape, int), np.full(shape, -100), np.zeros(shape, int)
    for row, sample in enumerate(samples):
        part = row, slice(len(sample["input_ids"]))
        ids[part], labels[part], mask[part] = sample["input_ids"], sample["labels"], 1
    batch = {"input_ids": ids, "labels": labels, "attention_mask": mask}
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def peer_rate(max_tokens, by_hand, workers, seconds):
    import datasets
    import torch

    with fb.Loader(PACK, shuffle=True, max_tokens=max_tokens, with_index=True) as loader:
        batches = [indices.tolist() for _, indices in loader]
    data, collate = datasets.load_from_disk(ARROW, keep_in_memory=True), pad_by_hand
    if by_hand:
        data = data.with_format("numpy")
    else:
        import transformers

        collate = transformers.DataCollatorForSeq2Seq(tokenizer())
    loader = torch.utils.data.DataLoader(
        data,
        batch_sampler=batches,
        collate_fn=collate,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    return steady_rate(loader, lambda batch: len(batch["input_ids"]), seconds)


def best_peer(max_tokens):
    """Whether the collator is written by hand, and the number of workers, at the peer's fastest."""
    settings = itertools.product((False, True), (0, 2))
    return max(settings, key=lambda setting: peer_rate(max_tokens, *setting, 1.0))


def compare(max_tokens, **others):
    if not ARROW.exists():
        isolated(write_data)
    by_hand, workers = isolated(best_peer, max_tokens)
    ours = {f"max_tokens={max_tokens}": {"max_tokens": max_tokens}} | others
    runs = {name: partial(isolated, forebay_rate, options) for name, options in ours.items()}
    runs["peer"] = partial(isolated, peer_rate, max_tokens, by_hand, workers, 3)
    rates = alternate(runs)
    peer = f"{'numpy padding' if by_hand else 'DataCollatorForSeq2Seq'}, {workers} workers"
    for name in ours:
        report_ratio(f"Chats a second, {name} / {peer}", rates[name], rates["peer"], least=10)


def small():
    compare(2048)


def large():
    compare(16_384, **{"4 rows of pack_to=4096": {"batch_size": 4, "pack_to": 4096}})


if __name__ == "__main__":
    harness.main(small, large)
