"""hf.from_pretrained against transformers' own from_pretrained."""

import copy
import inspect
import re

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import forebay as fb
from forebay import hf
from forebay.errors import UsageError
from forebay.memory.weights.tensor import Pooled

MEMORY = "600kB"
SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 2}
MARIAN = {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "vocab_size": 300}
MARIAN |= {"encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0, "decoder_start_token_id": 0}
IDS = torch.arange(3, 35).view(2, 16)
LM = tf.AutoModelForCausalLM


def llama(**options):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER, **options))


def mixtral():
    return tf.MixtralForCausalLM(tf.MixtralConfig(**DECODER, num_local_experts=16))


def untied():
    model = llama(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(300, 64))
    return model


def bert():
    return tf.BertForSequenceClassification(tf.BertConfig(**SIZES))


def marian():
    return tf.MarianMTModel(tf.MarianConfig(**MARIAN))


CASES = {
    "a base model, tied": (lambda: llama(tie_word_embeddings=True).model, LM, {}),
    "untied by the file": (untied, LM, {"dtype": "bfloat16"}),
    "a new head": (
        bert,
        tf.AutoModelForSequenceClassification,
        {"num_labels": 40, "ignore_mismatched_sizes": True},
    ),
    "computed positions": (marian, tf.AutoModelForSeq2SeqLM, {}),
    "experts beyond the budget": (mixtral, LM, {}),
    "experts in a loop": (mixtral, LM, {"experts_implementation": "eager"}),
    "experts that are not transposed": (
        lambda: tf.GptOssForCausalLM(tf.GptOssConfig(**DECODER, num_local_experts=16, head_dim=32)),
        LM,
        {},
    ),
}


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_same(ours, theirs):
    assert list(tensors(ours)) == list(tensors(theirs))
    for one, other in zip(tensors(ours).values(), tensors(theirs).values(), strict=True):
        assert one.requires_grad == other.requires_grad
        torch.testing.assert_close(one.detach().cpu(), other.detach(), rtol=0, atol=0)


@pytest.fixture
def folder(tmp_path):
    (model := llama()).generation_config.eos_token_id = [2, 7]
    model.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_transformers_gives(case, tmp_path):
    make, cls, options = CASES[case]
    make().save_pretrained(tmp_path, max_shard_size="200kB")
    options = options | {"output_loading_info": True}
    torch.manual_seed(0)
    theirs, their_report = cls.from_pretrained(tmp_path, **options)
    torch.manual_seed(0)
    ours, report = hf.from_pretrained(cls, tmp_path, memory=MEMORY, **options)
    assert (type(ours), ours.training, report) == (type(theirs), False, their_report)
    assert_same(ours, theirs)
    assert all(isinstance(each, Pooled) for each in ours.parameters() if each.nbytes > 8000)
    for model in ours, theirs:
        torch.manual_seed(0)
        model.train()(IDS, labels=IDS if model.can_generate() else IDS[:, 0]).loss.backward()
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(None if one.grad is None else one.grad.cpu(), other.grad)


def test_merged_experts_stay_in_their_files(tmp_path):
    (plain := mixtral().eval()).save_pretrained(tmp_path)
    model = hf.from_pretrained(LM, tmp_path, memory=(pool := fb.Pool(MEMORY)))
    assert torch.equal(*(each.generate(IDS, max_new_tokens=3) for each in (model, plain)))
    assert re.search(r"device to disk +0 ", str(pool.stats))


def test_legacy_names_and_adapters(tmp_path, folder):
    (plain := bert()).save_pretrained(tmp_path)
    state = load_file(file := tmp_path / "model.safetensors")
    save_file({k.replace("Norm.weight", "Norm.gamma"): v.clone() for k, v in state.items()}, file)
    assert_same(hf.from_pretrained(type(plain), tmp_path, memory=MEMORY), plain)
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(LM.from_pretrained(folder), config).save_pretrained(lora := tmp_path / "a")
    for cls in LM, peft.AutoPeftModelForCausalLM:
        ours, theirs = hf.from_pretrained(cls, lora, memory=MEMORY), cls.from_pretrained(lora)
        assert_same(ours, theirs)
        assert torch.equal(ours(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize("way", ["alone", "lora", "checkpointing", "copy", "in a block"])
def test_the_model_offloads_its_own_activations(way, folder):
    pool, ids = fb.Pool(MEMORY), IDS.repeat(8, 1)
    ours, theirs = hf.from_pretrained(LM, folder, memory=pool), LM.from_pretrained(folder)
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert ours.generation_config == theirs.generation_config
    losses = []
    for model in ours, theirs:
        torch.manual_seed(0)
        if way == "lora":
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        elif way == "checkpointing":
            model.activation_checkpointing_enable()
        elif way == "copy":
            model = copy.deepcopy(model)
        if way == "in a block" and model is ours:
            with fb.offload(pool):
                loss = model.train()(ids, labels=ids).loss
        else:
            loss = model.train()(ids, labels=ids).loss
        loss.backward()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1])
    assert pool.stats._has_held("activations")


def test_an_interrupt_leaves_no_block_open(folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = hf.from_pretrained(LM, folder, memory=MEMORY)
    model.model.norm.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(IDS)
    assert not torch.overrides._get_current_function_mode_stack()
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def test_training_keeps_a_cache_only_when_asked(folder):
    model = hf.from_pretrained(LM, folder, memory=MEMORY)
    assert model(IDS).cache.get_seq_length() == 16
    assert model.train()(IDS, use_cache=True).cache.get_seq_length() == 16
    with pytest.raises(UsageError, match="use_cache=True"):
        model(IDS, cache=model(IDS).cache)


def test_what_cannot_work_raises_with_a_remedy(folder):
    for option in "device_map", "quantization_config", "tp_plan":
        with pytest.raises(UsageError, match=f"cannot take {option}=.\n."):
            hf.from_pretrained(LM, folder, **{option: "auto"})
    with pytest.raises(UsageError, match="class first"):
        hf.from_pretrained(str(folder), LM)
    with pytest.raises(UsageError, match="loaded no model"):
        hf.from_pretrained(tf.AutoConfig, folder)
    torch.save(llama().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(UsageError, match="not safetensors"):
        hf.from_pretrained(LM, folder, use_safetensors=False)
    assert type(LM.from_pretrained(folder).lm_head.weight) is torch.nn.Parameter


@pytest.mark.parametrize("make", [marian, mixtral])
def test_a_meta_model_is_converted_too_and_takes_its_generation_settings(make, tmp_path):
    (plain := make()).generation_config.eos_token_id = [2, 7]
    plain.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = make()
    model.generation_config.max_new_tokens = 5
    assert_same(fb.offload_weights(model, fb.Pool(MEMORY), checkpoint=tmp_path), plain)
    settings = model.generation_config
    assert (settings.eos_token_id, settings.max_new_tokens) == ([2, 7], 5)
