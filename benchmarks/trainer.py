"""`hf.Trainer` in a memory cgroup, with a model whose weights alone are twice the cap."""

import shutil
from pathlib import Path

import harness
import outside
import torch
from harness import WORK, isolated, report
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, TrainingArguments

import forebay as fb
from forebay import hf

CAP = 300_000_000
LARGE = {"n_embd": 1024, "n_head": 16, "n_layer": 12}
SMALL = {"n_embd": 48, "n_layer": 1}
TOKENS = torch.randint(4096, (4, 32), generator=torch.Generator().manual_seed(0))


def write(sizes, folder):
    config = GPT2Config(vocab_size=4096, n_positions=64, bos_token_id=0, eos_token_id=0, **sizes)
    GPT2LMHeadModel(config).save_pretrained(Path(folder, "model"), max_shard_size="300MB")


def generated(model):
    return model.eval().generate(TOKENS[:1, :4], max_new_tokens=2, pad_token_id=0).tolist()


def train(folder, last_step):
    """Loads, trains and saves. Returns the steps that it ran, and what the model generates."""
    with fb.Pool("100MB", spill_dir=WORK) as pool:
        model = hf.from_pretrained(AutoModelForCausalLM, folder / "model", memory=pool)
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
        args = TrainingArguments(folder / "run", max_steps=last_step, save_total_limit=1, **quiet)
        rows, steps = [{"input_ids": ids, "labels": ids} for ids in TOKENS], []
        hook = model.register_forward_hook(lambda *_: steps.append(trainer.state.global_step + 1))
        trainer = hf.Trainer(model, args, train_dataset=fb.Loader(rows, 1, memory="20MB"))
        trainer.train(resume_from_checkpoint=last_step > 1)
        hook.remove()
        return steps, generated(model)


def sitting(folder, last_step):
    write(SMALL, small := Path(folder, f"small-{last_step}"))
    train(small, 1)  # Load the code, which is not the memory in question.
    with outside.memory_cap(CAP):
        return train(Path(folder), last_step)


def generated_without_forebay(folder):
    return generated(AutoModelForCausalLM.from_pretrained(folder))


def capped():
    shutil.rmtree(folder := WORK / "trainer", ignore_errors=True)
    try:
        isolated(write, LARGE, folder)
        (first, _), (second, tokens) = (isolated(sitting, folder, step) for step in (1, 2))
        assert (first, second) == ([1], [2])
        last = folder / "run/checkpoint-2"
        assert isolated(generated_without_forebay, last) == tokens
        ratio = sum(file.stat().st_size for file in last.glob("*.safetensors")) / CAP
        report("weights over the cap: load, train, save, resume and generate", ratio, least=2)
    finally:
        outside.remove_abandoned_caps()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    harness.main(capped)
