"""A pooled model saves the files that the plain one does, under transformers, PEFT and Trainer."""

import copy
import random

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import forebay as fb
from forebay import hf
from forebay.errors import DataError
from forebay.memory.weights import writing
from forebay.memory.weights.loading import load_pickled, load_safetensors
from forebay.memory.weights.offloading import weights_of
from forebay.memory.weights.rearranging import ResultsInPool
from forebay.memory.weights.tensor import Pooled

SIZES = {
    "vocab_size": 2000,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def make(kind="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def pooled(model):
    """The embeddings are larger than this budget."""
    return fb.offload_weights(model, fb.Pool("400kB"))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same(model, plain):
    found = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(found, dict(plain.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "60KB", "variant": "v1"}, {"save_original_format": False}]
)
@pytest.mark.parametrize(
    ("kind", "config"),
    [("llama", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 3})],
)
def test_the_files_are_the_plain_models(kind, config, options, tmp_path):
    plain = make(kind, **config)
    plain.model.norm.bfloat16()
    plain.generation_config.max_new_tokens = 7
    model = pooled(copy.deepcopy(plain))
    plain.save_pretrained(tmp_path / "plain", **options)
    model.save_pretrained(tmp_path / "pooled", state_dict=model.state_dict(), **options)
    assert files(tmp_path / "pooled") == files(tmp_path / "plain")


def test_converted_experts_wait_in_the_pool(tmp_path, monkeypatch):
    seen = {}
    monkeypatch.setattr(writing, "write_tensors", lambda path, tensors, _: seen.update(tensors))
    pooled(make("mixtral", num_local_experts=3)).save_pretrained(tmp_path)
    experts = [tensor for name, tensor in seen.items() if ".experts." in name]
    assert [isinstance(tensor, Pooled) for tensor in experts] == [True] * 9


def test_any_view_or_join_is_written_as_torch_makes_it(tmp_path):
    plain = nn.Linear(360, 400, bias=False)
    model, choose = pooled(copy.deepcopy(plain)), random.Random(0)
    for _ in range(8):
        shape = choose.choice([(400, 360), (2, 200, 360), (20, 40, 180), (4, 2, 18000)])
        axes, dim = choose.sample(range(len(shape)), len(shape)), choose.randrange(len(shape))
        index = tuple(slice(choose.randrange(2), None, choose.choice([1, 1, 3])) for _ in shape)
        results = []
        for each in plain, model:
            view = each.weight.detach().view(shape)[index].permute(axes)
            with ResultsInPool():
                made = view.contiguous(), torch.cat([view, view], dim), torch.stack([view] * 2, dim)
            results.append({str(at): tensor.contiguous() for at, tensor in enumerate(made)})
        safetensors.torch.save_file(results[1], tmp_path / "file")
        assert (tmp_path / "file").read_bytes() == safetensors.torch.save(results[0])
    assert safetensors.torch.save(model.state_dict()) == safetensors.torch.save(plain.state_dict())


@pytest.mark.parametrize("earlier", ["60KB", "1GB"])
def test_an_earlier_save_goes_only_when_the_new_one_is_complete(earlier, tmp_path, monkeypatch):
    model, write = pooled(make()), writing.write_tensors
    model.save_pretrained(tmp_path, variant="other")
    others = set(files(tmp_path))
    model.save_pretrained(tmp_path, max_shard_size=earlier)
    before = files(tmp_path)

    def fail_at_the_second(path, *args):
        if "00002-of" in path.name:
            raise KeyboardInterrupt
        write(path, *args)

    with torch.no_grad():
        model.lm_head.weight.add_(1)
    with monkeypatch.context() as patch:
        patch.setattr(writing, "write_tensors", fail_at_the_second)
        with pytest.raises(KeyboardInterrupt):
            model.save_pretrained(tmp_path, max_shard_size="700KB")
    assert files(tmp_path) == before
    model.save_pretrained(tmp_path, max_shard_size="700KB")
    shards = {f"model-0000{at}-of-00002.safetensors" for at in (1, 2)}
    assert set(files(tmp_path)) == others | shards | {"model.safetensors.index.json"}
    assert_same(model, type(model).from_pretrained(tmp_path))


@pytest.mark.parametrize("is_pooled_first", [True, False])
def test_peft_saves_loads_and_merges(is_pooled_first, tmp_path):
    def adapted(model):
        torch.manual_seed(1)
        options = {"init_lora_weights": False, "modules_to_save": ["lm_head"]}
        targets = ["q_proj", "embed_tokens"]
        return peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules=targets, **options))

    plain = adapted(make())
    model = adapted(pooled(make())) if is_pooled_first else pooled(adapted(make()))
    for name, each in ("plain", plain), ("pooled", model):
        each.save_pretrained(tmp_path / name, save_embedding_layers=True)
    saved = [files(tmp_path / name)["adapter_model.safetensors"] for name in ("plain", "pooled")]
    assert saved[0] == saved[1]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0 if parameter.requires_grad else 1)
    model.load_adapter(tmp_path / "pooled", "default")
    assert_same(model, plain)
    loaded = peft.PeftModel.from_pretrained(pooled(make()), tmp_path / "pooled")
    merged = plain.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    for each in loaded, model:
        each.merge_and_unload().save_pretrained(tmp_path / "pooled and merged")
        assert files(tmp_path / "pooled and merged") == files(tmp_path / "merged")


def test_the_stock_trainer_resumes_and_loads_the_best_model(tmp_path):
    tokens = torch.randint(256, (8, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens]

    def train(model, name, resume=None):
        settings = transformers.TrainingArguments(
            tmp_path / name,
            max_steps=3,
            per_device_train_batch_size=2,
            save_steps=1,
            eval_strategy="steps",
            eval_steps=1,
            load_best_model_at_end=True,
            greater_is_better=True,  # So the best model is not the last.
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows).train(resume)
        return model, files(tmp_path / name / "checkpoint-3")["model.safetensors"]

    options = {"vocab_size": 256, "tie_word_embeddings": True}
    plain, last = train(make(**options), "plain")
    for name, resume in ("first", None), ("again", str(tmp_path / "first/checkpoint-2")):
        model, found = train(fb.offload_weights(make(**options), fb.Pool("600kB")), name, resume)
        assert found == last
        assert_same(model, plain)


def test_a_checkpoint_is_read_into_the_pool(tmp_path):
    def build():
        convolution = nn.Conv2d(16, 16, 3).to(memory_format=torch.channels_last)
        model = pooled(nn.Sequential(nn.Embedding(2000, 64), convolution))
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sin()
        optimizer.step()

    model, optimizer = build()
    step(model, optimizer)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer")
    other, resumed = build()
    other.load_state_dict(load_safetensors(tmp_path / "model", weights_of(other)))
    resumed.load_state_dict(load_pickled(tmp_path / "optimizer", weights_of(other)))
    (tmp_path / "optimizer").write_bytes(b"cut")
    for parameter in other[0].weight, other[1].weight:
        moment = resumed.state[parameter]["exp_avg"]
        assert isinstance(moment, Pooled)
        assert moment.stride() == parameter.stride()
    step(model, optimizer)
    step(other, resumed)
    assert all(map(torch.equal, model.parameters(), other.parameters()))
    with pytest.raises(DataError, match="cut short"):
        load_pickled(tmp_path / "optimizer", weights_of(other))


def test_a_model_saves_over_the_files_that_it_is_reading(tmp_path):
    (plain := make("mixtral", num_local_experts=3)).save_pretrained(tmp_path)
    model = hf.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, memory="400kB")
    for each in plain, model:
        each.model.layers[0].mlp.experts.gate_up_proj.data.mul_(2)
    model.save_pretrained(tmp_path, max_shard_size="600KB")
    assert_same(model, plain)
    assert_same(type(plain).from_pretrained(tmp_path), plain)
