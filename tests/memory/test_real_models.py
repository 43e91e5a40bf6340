"""transformers' and PEFT's models, unchanged, with their weights in a pool."""

import functools

import peft
import pytest
import torch
import transformers as hf
from pooling import assert_same, check, train
from torch.optim import AdamW

import forebay as fb

MEMORY = 200_000
WIDTHS = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 2}
TOKENS = {"vocab_size": 300, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": None}
CONFIGS = {
    "GPT2LMHeadModel": hf.GPT2Config(n_embd=48, n_head=2, n_positions=32, **TOKENS),
    "LlamaForCausalLM": hf.LlamaConfig(**WIDTHS, **TOKENS),
    "BertForMaskedLM": hf.BertConfig(**WIDTHS, **TOKENS),
    "ViTForImageClassification": hf.ViTConfig(**WIDTHS, num_hidden_layers=2, image_size=32),
    "ResNetForImageClassification": hf.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 48], depths=[1, 1], layer_type="basic"
    ),
}


def make(name="GPT2LMHeadModel"):
    torch.manual_seed(0)
    return getattr(hf, name)(CONFIGS[name])


def loss(model):
    if model.main_input_name == "pixel_values":
        return model(torch.randn(2, 3, 32, 32), labels=torch.tensor([0, 1])).loss
    return model(tokens := torch.randint(300, (2, 12)), labels=tokens).loss


@pytest.mark.parametrize("name", [name for name in CONFIGS if name[:3] in ("GPT", "ViT", "Res")])
def test_twenty_steps_are_equal_to_the_bit(name):
    check(functools.partial(make, name), memory=MEMORY, offloads=True, steps=20, loss=loss)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_meta_model_loads_what_save_pretrained_wrote(name, tmp_path):
    (plain := make(name)).save_pretrained(tmp_path, max_shard_size="50KB")
    with torch.device("meta"):
        model = make(name)
    fb.offload_weights(model, fb.Pool(MEMORY), checkpoint=tmp_path)
    losses = [train(each, AdamW(each.parameters()), 2, loss) for each in (model, plain)]
    assert losses[0] == losses[1]
    fb.save_weights(model, (folder := tmp_path / "tuned").mkdir() or folder / "model.safetensors")
    model.config.save_pretrained(folder)
    assert_same(type(model).from_pretrained(folder), plain)


def test_a_base_models_checkpoint_generates_the_same(tmp_path):
    (plain := make().eval()).transformer.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = make().eval()
    fb.offload_weights(model, fb.Pool(MEMORY), checkpoint=tmp_path)
    options = {"max_new_tokens": 8, "num_beams": 2, "pad_token_id": 0}
    assert torch.equal(*(m.generate(torch.tensor([[5, 6]]), **options) for m in (model, plain)))


@pytest.mark.parametrize("is_pooled_first", [True, False])
def test_lora_with_gradient_checkpointing(is_pooled_first, tmp_path):
    def adapted(model):
        torch.manual_seed(0)
        model.activation_checkpointing_enable()
        return peft.get_peft_model(model, peft.LoraConfig(r=4, fan_in_fan_out=True))

    pooled = functools.partial(fb.offload_weights, pool=fb.Pool(MEMORY))
    model = adapted(pooled(make())) if is_pooled_first else pooled(adapted(make()))
    plain = adapted(make())
    losses = [train(each, AdamW(each.parameters()), 3, loss) for each in (model, plain)]
    assert losses[0] == losses[1]
    model.save_pretrained(tmp_path)
    assert_same(peft.PeftModel.from_pretrained(make(), tmp_path), plain)
    assert_same(model.merge_and_unload(), plain.merge_and_unload())
