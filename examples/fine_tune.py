"""Fine-tune a pretrained language model on a text, in less memory than its weights and state.

    python fine_tune.py text.txt [MODEL] [MEMORY] [STEPS]

It needs transformers. MODEL is a name on Hugging Face's hub, or a folder. distilgpt2's weights,
gradients and Adam's state take 1.3 GB, and here they and the activations get 300 MB. It takes
12 steps, and writes tokens.npy and the model's folder, tuned, into the current folder.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import forebay as fb

LENGTH = 128


def main(text, name="distilbert/distilgpt2", memory="300MB", steps=12):
    steps = int(steps)
    wanted = ["*.safetensors", "*.json", "*.txt"]
    folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(Path(text).read_text(encoding="utf-8"), verbose=False)["input_ids"]
    np.save("tokens.npy", np.array(ids, np.uint32))
    loader = fb.Loader(fb.tokens("tokens.npy", length=LENGTH), 2, shuffle=True, memory="50MB")

    with torch.device("meta"):  # It has shapes, and no values.
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    pool = fb.Pool(memory)
    model = fb.offload_weights(model, pool, checkpoint=folder)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    batches = itertools.chain.from_iterable(itertools.repeat(loader, steps))
    for step, (x, y) in enumerate(itertools.islice(batches, steps)):
        with fb.offload(pool):
            loss = torch.nn.functional.cross_entropy(model(x).logits.flatten(0, 1), y.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    print(pool.stats)

    model.config.save_pretrained("tuned")
    tokenizer.save_pretrained("tuned")
    fb.save_weights(model, "tuned/model.safetensors")
    written = model.eval().generate(x[:1, :8], max_new_tokens=16, pad_token_id=0)
    print(tokenizer.decode(written[0]))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
