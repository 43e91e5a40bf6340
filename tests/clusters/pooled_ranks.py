"""The scenarios that two ranks run for `test_pooled_ranks`, each against plain torch's DDP."""

import contextlib
import copy
import functools
import json
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from pooling import AMPLE, TIGHT, Net, assert_same
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import forebay as fb
from forebay.errors import UsageError


def own_weights(model):
    """Make a model's weights differ between the ranks."""
    torch.manual_seed(distributed.get_rank())
    for parameter in model.parameters():
        parameter.data.add_(0.01 * torch.randn_like(parameter))
    return model


def train(model, around=contextlib.nullcontext, parts=2, clip=None, shape=(2, 9), **options):
    wrapped = DDP(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    torch.manual_seed(10 + distributed.get_rank())
    for _ in range(2):
        for part in range(parts):
            tokens = torch.randint(701, shape)
            with wrapped.no_sync() if part + 1 < parts else contextlib.nullcontext():
                with around():
                    logits = wrapped(tokens).flatten(0, 1)
                    loss = nn.functional.cross_entropy(logits, tokens.flatten())
                loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()


def compare(make, memory=TIGHT, then=lambda model: model, exact=True, tiles=False, **loop):
    plain, pool = then(own_weights(make())), fb.Pool(memory)
    model = then(fb.offload_weights(own_weights(make()), pool))
    train(plain, **loop)
    train(model, functools.partial(fb.offload, pool, tile=tiles), **loop)
    assert 0 < pool.stats.to_dict()["device"]["peak_bytes"] <= memory
    if exact:
        assert_same(model, plain)
    else:
        ours = {name: value.cpu() for name, value in model.state_dict().items()}
        torch.testing.assert_close(ours, dict(plain.state_dict()))
    return pool.stats.to_dict()


class Adapted(nn.Module):
    """A frozen layer with a low-rank update."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.down, self.up = nn.Linear(layer.in_features, 9), nn.Linear(9, layer.out_features)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def with_adapters(model):
    model.requires_grad_(False)
    model.layers[0], model.layers[3] = Adapted(model.layers[0]), Adapted(model.layers[3])
    return model


class Branching(Net):
    """Each rank uses another expert, and none uses the third."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(67, 67) for _ in range(3))

    def forward(self, tokens):
        return self.head(self.experts[distributed.get_rank()](self.embed(tokens)))


class Nested(Net):
    """Backward reaches its first parameter inside a reentrant checkpoint."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(67, 701)

    def forward(self, tokens):
        hidden = checkpoint(self.layers, self.embed(tokens), use_reentrant=True)
        return checkpoint(self.head, hidden, use_reentrant=True)


class Convolving(Net):
    """With buffers, a weight that is not contiguous, and a sparse gradient."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(701, 67, sparse=True), nn.BatchNorm2d(67)
        self.mix = nn.Conv2d(67, 67, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm.running_mean += distributed.get_rank()
        del self.layers

    def forward(self, tokens):
        image = self.embed(tokens).transpose(1, 2)[..., None]
        return self.head(self.norm(self.mix(image))[..., 0].transpose(1, 2))


def accumulation_with_tied_weights():
    assert compare(Net)["device_to_disk"]["bytes"]


def clipping():
    compare(Net, clip=0.1, exact=False)


def budgets_that_differ():
    compare(Net, (TIGHT, AMPLE)[distributed.get_rank()])


def a_rank_that_pools_nothing():
    def make():
        torch.manual_seed(0)
        return own_weights(nn.Sequential(nn.Embedding(701, 8), nn.Linear(8, 701)))

    rank = distributed.get_rank()
    plain, model = make(), fb.offload_weights(make(), fb.Pool([TIGHT, "1GB"][rank]))
    assert all(type(each) is nn.Parameter for each in model.parameters()) == bool(rank)
    train(plain)
    train(model)
    assert_same(model, plain)


def a_weight_larger_than_the_budget():
    compare(Net, 150_000, exact=False, tiles=True)


def tiled_logits():
    options = {"shape": (4, 64), "find_unused_parameters": True}
    stats = compare(Net, 2_000_000, exact=False, tiles=True, **options)
    assert not stats["made_whole"]


def adapters_before_pooling():
    compare(lambda: with_adapters(Net()))


def adapters_after_pooling():
    compare(Net, then=with_adapters)


def checkpointing():
    compare(lambda: Net(reentrant=False))
    compare(Nested)


def unused_parameters():
    compare(Branching, find_unused_parameters=True)


def buffers_layouts_and_sparse_gradients():
    compare(Convolving, 1_000_000, exact=False)


def a_wrapper_around_the_model():
    compare(
        Net, then=lambda model: nn.Sequential(model, nn.LayerNorm(701)), static_graph=True, parts=1
    )


def a_group_for_each_rank():
    groups = [distributed.new_group([rank]) for rank in range(2)]
    compare(Net, process_group=groups[distributed.get_rank()])


def frozen_weights_of_a_checkpoint_are_not_written():
    fb.save_weights(Net(), path := f"base{distributed.get_rank()}.safetensors")
    model = fb.offload_weights(Net(), pool := fb.Pool(TIGHT), checkpoint=path)
    train(with_adapters(model))
    model.cpu()  # As Lightning does at the end.
    assert not pool.stats.to_dict()["device_to_disk"]["bytes"]


def refusals():
    pool, tokens = fb.Pool(TIGHT), torch.tensor([[1]])
    wrapped = DDP(fb.offload_weights(Net(), pool))
    with pytest.raises(UsageError, match="communication hook"):
        wrapped.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(UsageError, match="same number of batches"):
        wrapped.join()
    with pytest.raises(UsageError, match="save its module"):
        copy.deepcopy(wrapped)
    with_adapters(wrapped.module)
    with pytest.raises(UsageError, match="adapters first"):
        wrapped(tokens)
    with pytest.raises(UsageError, match="wrap the result"):
        fb.offload_weights(late := DDP(Net()), pool)
    fb.offload_weights(late.module, pool)
    with pytest.raises(UsageError, match="wrap the result"):
        late(tokens)
    with pytest.raises(UsageError, match="same model on every rank"):
        DDP(fb.offload_weights(nn.Linear(64, 64 + distributed.get_rank()), pool))


def sharding_that_is_imported_after_pooling():
    model = fb.offload_weights(Net(), fb.Pool(TIGHT))
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(UsageError, match="FSDP cannot"):
        fully_shard(model)


def classifier():
    torch.manual_seed(0)
    return own_weights(nn.Sequential(nn.Linear(150, 300), nn.Tanh(), nn.Linear(300, 150)))


def samples():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(32, 150, generator=generator), torch.randint(150, (32,), generator=generator)
    return torch.utils.data.TensorDataset(x, y)


def fit_saves_and_resumes():
    fb.Report.save = lambda report, path: None  # Charts take seconds.

    def fit(output, steps, **options):
        model, loader = classifier(), fb.Loader(samples(), 2, shuffle=True)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        options |= {"accumulate": 2, "ema": 0.5, "max_steps": steps, "scheduler": scheduler}
        fb.fit(model, loader, output=output, **options)
        return model

    plain, pooling = fit("plain", 5), {"offload": TIGHT, "offload_weights": True}
    fit("pooled", 2, **pooling)
    assert_same(fit("pooled", 5, **pooling), plain)
    files = [Path(run, "model/model.safetensors").read_bytes() for run in ("plain", "pooled")]
    assert files[0] == files[1]


def accelerate():
    from accelerate import Accelerator

    def run(model):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        parts = torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(samples(), 4)
        wrapped, optimizer, loader = accelerator.prepare(model, *parts)
        assert isinstance(wrapped, DDP)
        for x, y in loader:
            with accelerator.accumulate(wrapped):
                accelerator.backward(nn.functional.cross_entropy(wrapped(x), y))
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_same(run(fb.offload_weights(classifier(), fb.Pool(TIGHT))), run(classifier()))


def lightning():
    from lightning import LightningModule, Trainer

    class Task(LightningModule):
        def __init__(self, model, is_automatic):
            super().__init__()
            self.model, self.automatic_optimization = model, is_automatic

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss)
            self.optimizers().step()
            self.optimizers().zero_grad()
            return None

        def validation_step(self, batch):
            self.model(batch[0])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def run(model, is_automatic):
        options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "barebones": True}
        trainer = Trainer(strategy="ddp", accumulate_grad_batches=1 + is_automatic, **options)
        task, loader = Task(model, is_automatic), torch.utils.data.DataLoader(samples(), 4)
        trainer.validate(task, loader, verbose=False)
        trainer.fit(task, loader)
        return model

    warnings.simplefilter("ignore")  # Lightning gives advice.
    for is_automatic in True, False:
        model = fb.offload_weights(classifier(), pool := fb.Pool(TIGHT))
        assert_same(run(model, is_automatic), run(classifier(), is_automatic))
        assert "in a pool" in repr(model[0].weight)
        assert pool.stats.to_dict()["device"]["peak_bytes"] <= TIGHT


def transformers_trainer():
    import peft
    import transformers

    from forebay import hf

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=701, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    kind, folder = transformers.LlamaForCausalLM, f"llama{distributed.get_rank()}"
    config.save_pretrained(folder)
    fb.save_weights(kind(config), f"{folder}/model.safetensors")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(701, (16, 12))]

    def run(model, has_adapters):
        torch.manual_seed(distributed.get_rank())
        if has_adapters:
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        arguments = transformers.TrainingArguments(
            "trained",
            use_cpu=True,
            ddp_backend="gloo",
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=has_adapters,
            save_strategy="no",
            disable_tqdm=True,
        )
        (trainer := transformers.Trainer(model, arguments, train_dataset=data)).train()
        assert isinstance(trainer.model_wrapped, DDP)
        return {name: value.cpu() for name, value in model.state_dict().items()}

    for has_adapters in False, True:
        ours = run(hf.from_pretrained(kind, folder, memory=TIGHT), has_adapters)
        torch.testing.assert_close(ours, run(kind.from_pretrained(folder), has_adapters))


PLAIN = [
    sharding_that_is_imported_after_pooling,  # First, since torch's optimizers import FSDP.
    accumulation_with_tied_weights,
    clipping,
    budgets_that_differ,
    a_rank_that_pools_nothing,
    a_weight_larger_than_the_budget,
    tiled_logits,
    adapters_before_pooling,
    adapters_after_pooling,
    checkpointing,
    unused_parameters,
    buffers_layouts_and_sparse_gradients,
    a_wrapper_around_the_model,
    a_group_for_each_rank,
    frozen_weights_of_a_checkpoint_are_not_written,
    refusals,
]
TRAINERS = [fit_saves_and_resumes, accelerate, transformers_trainer, lightning]

if __name__ == "__main__":
    warnings.simplefilter("error", fb.errors.ForebayWarning)
    distributed.init_process_group("gloo")
    failures = {}
    for name in sys.argv[1:]:
        try:
            globals()[name]()
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
            print(failures[name], file=sys.stderr)
    Path(f"failures{distributed.get_rank()}.json").write_text(json.dumps(failures))
    distributed.destroy_process_group()
