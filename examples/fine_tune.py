"""Fine-tune a pretrained language model on chats or a text, in less memory than it would take.

    python fine_tune.py chats.jsonl [MODEL] [MEMORY] [STEPS]
    python fine_tune.py text.txt [MODEL] [MEMORY] [STEPS]

Each line of chats.jsonl has `prompt` and `completion` or, for a model with a chat template,
`messages`. The model learns only the answers, in batches of chats of similar length.

It needs forebay[hf]. MODEL is a name on Hugging Face's hub, or a folder. distilgpt2's weights,
gradients and Adam's state take 1.3 GB, and here they and the activations get 300 MB. It takes
12 steps, and writes the tokens and the model's folder, tuned, into the current folder. If it is
stopped, the same command resumes from the last checkpoint.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import forebay as fb
from forebay import hf

LENGTH, BATCH = 128, 2


def loader_of(path, tokenizer):
    """Return a loader, and a few tokens for the tuned model to continue."""
    options = {"shuffle": True, "memory": "50MB"}
    if path.endswith(".jsonl"):
        chats = fb.pack(path, "chats.fb", tokenizer=tokenizer)
        loader = fb.Loader(chats, max_tokens=BATCH * LENGTH, overflow="truncate", **options)
        return loader, chats[0]["input_ids"][:8].tolist()
    ids = tokenizer(Path(path).read_text(encoding="utf-8"), verbose=False)["input_ids"]
    np.save("tokens.npy", np.array(ids, np.uint32))
    return fb.Loader(fb.tokens("tokens.npy", length=LENGTH), BATCH, **options), ids[:8]


def main(path, name="distilbert/distilgpt2", memory="300MB", steps=12):
    tokenizer = AutoTokenizer.from_pretrained(name)
    loader, start = loader_of(path, tokenizer)

    pool = fb.Pool(memory, device="cuda" if torch.cuda.is_available() else "cpu")
    model = hf.from_pretrained(AutoModelForCausalLM, name, memory=pool)
    args = TrainingArguments(
        "tuned",
        max_steps=int(steps),
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_steps=50,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = hf.Trainer(model, args, train_dataset=loader, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=any(Path("tuned").glob("checkpoint-*")))
    trainer.save_model()
    for entry in trainer.state.log_history:
        if "loss" in entry:
            print(f"step {entry['step']}: loss {entry['loss']:.3f}")
    print(pool.stats)

    prompt = torch.tensor([start], device=model.device)
    written = model.eval().generate(prompt, max_new_tokens=16, pad_token_id=0, use_cache=True)
    print(tokenizer.decode(written[0]))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
