"""An epoch of supervised fine-tuning on chats of very different lengths.

Every run trains the same small Llama on the same samples with `Trainer`, in as nearly the same
number of steps as its batches allow, so that a step has the same tokens on average.
"""

import functools
import shutil
import time

import harness
import numpy as np
import torch
import transformers
from harness import WORK, alternate, report, report_ratio

import forebay as fb
from forebay import hf

# With fewer samples, the groups of similar lengths alone outnumber the steps of the peers.
SAMPLES, BATCH, VOCABULARY, LONGEST = 384, 8, 1024, 2048
STEPS = SAMPLES // BATCH
FOLDER = WORK / "fine_tuning"


def chats():
    """Lengths are log-normal with a median of 180. The first third of each is the prompt."""
    generator = np.random.default_rng(0)
    for length in generator.lognormal(np.log(180), 0.9, SAMPLES).clip(8, LONGEST).astype(int):
        ids = generator.integers(1, VOCABULARY, length)
        yield {"input_ids": ids, "labels": np.where(np.arange(length) < length // 3, -100, ids)}


def padded(samples):
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    ids, labels = ([torch.from_numpy(each[name]) for each in samples] for name in samples[0])
    return {
        "input_ids": pad(ids),
        "labels": pad(labels, padding_value=-100),
        "attention_mask": pad([torch.ones_like(each) for each in ids]),
    }


def epoch(kind, data, collator=None, **options):
    """Samples a second."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    args = transformers.TrainingArguments(
        FOLDER / "run", num_train_epochs=1, dataloader_pin_memory=False, **quiet, **options
    )
    trainer = kind(transformers.LlamaForCausalLM(config), args, collator, data)
    trainer.remove_callback(transformers.PrinterCallback)
    started = time.perf_counter()
    trainer.train()
    return SAMPLES / (time.perf_counter() - started)


def nearest_loader(data):
    """The loader whose number of steps is nearest to the peers', and not below it if tied."""
    limits = range(LONGEST, 8 * LONGEST, 128)
    steps = {limit: len(fb.Loader(data, shuffle=True, max_tokens=limit)) for limit in limits}
    limit = min(limits, key=lambda limit: abs(steps[limit] - STEPS))
    return fb.Loader(data, shuffle=True, max_tokens=limit)


def fine_tuning():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    samples = list(chats())
    loader = nearest_loader(fb.pack(samples, FOLDER / "chats.fb"))
    stock = functools.partial(
        epoch, transformers.Trainer, samples, padded, per_device_train_batch_size=BATCH
    )
    runs = {
        "forebay": functools.partial(epoch, hf.Trainer, loader),
        "random": stock,
        "grouped": functools.partial(stock, train_sampling_strategy="group_by_length"),
    }
    for run in runs.values():  # Load the code.
        run(max_steps=1)
    rates = alternate(runs)
    report("steps of max_tokens=, over the peers'", len(loader) / STEPS, least=0.9, most=1.1)
    report_ratio("against padded random batches", rates["forebay"], rates["random"], least=2)
    report_ratio("against grouping by length", rates["forebay"], rates["grouped"], least=1)


if __name__ == "__main__":
    harness.main(fine_tuning)
