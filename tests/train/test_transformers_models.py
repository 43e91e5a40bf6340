"""`fb.fit` gives the losses of a plain loop for transformers' models, with and without PEFT."""

import copy

import pytest
import torch
from making import events

import forebay as fb

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
IMAGE_TOKEN = 19


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("forebay.Report.save", lambda *_: None)


def text():
    """Twelve samples. The first four have no padding, and the others less and less text."""
    ids = torch.randint(1, IMAGE_TOKEN, (12, 10))
    mask = torch.arange(10) < torch.tensor([10, 10, 10, 10, 9, 8, 6, 6, 7, 6, 10, 6])[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **SIZES)), text()


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES),
        text_config=transformers.LlamaConfig(vocab_size=20, **SIZES),
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    data = text() | {"pixel_values": torch.randn(12, 3, 8, 8)}
    data["input_ids"][:, :4], data["labels"][:, :4] = IMAGE_TOKEN, -100
    return transformers.LlavaForConditionalGeneration(config), data


def bert(kind, dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = kind(transformers.BertConfig(vocab_size=20, **SIZES, **rates))
    return model, text() | {"token_type_ids": torch.randint(2, (12, 10))}


def masked_bert():
    return bert(transformers.BertForMaskedLM)


def classifier(dropout=0.0):
    model, data = bert(transformers.BertForSequenceClassification, dropout)
    return model, data | {"labels": torch.randint(2, (12,))}


def answerer():
    model, data = bert(transformers.BertForQuestionAnswering)
    del data["labels"]
    start, end = torch.randint(6, (2, 12))
    return model, data | {"start_positions": start, "end_positions": end}


def with_lora(model, task):
    names = ["q_proj"] if task == "CAUSAL_LM" else ["query"]
    config = peft.LoraConfig(task_type=task, target_modules=names, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def batches_of(data, size):
    return [
        {name: each[at : at + size] for name, each in data.items()} for at in range(0, 12, size)
    ]


def check_against_a_plain_loop(output, model, data, accumulate, wrap=lambda model: model):
    plain, expected = copy.deepcopy(model).train(), []
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    torch.manual_seed(1)
    for batch in batches_of(data, 6) * 2:
        optimizer.zero_grad()
        (loss := plain(**batch).loss).backward()
        optimizer.step()
        expected.append(loss.item())

    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    torch.manual_seed(1)
    result = fb.fit(
        wrap(model),
        list(map(transformers.BatchEncoding, batches_of(data, 6 // accumulate))),
        batches_of(data, 5),
        output=output,
        epochs=2,
        accumulate=accumulate,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ConstantLR(optimizer, 1),
        log_interval_steps=1,
    )
    assert [line["loss"] for line in events(output, "train")] == pytest.approx(expected, 1e-5)
    assert result.metrics["loss"] == pytest.approx(plain.eval()(**data).loss.item(), 1e-5)
    for found, weight in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found, weight)


@pytest.mark.parametrize(
    ("make", "task", "accumulate"),
    [
        (llama, None, 1),
        (llama, None, 3),
        (llama, "CAUSAL_LM", 6),
        (llava, "CAUSAL_LM", 1),
        (llava, "CAUSAL_LM", 3),
        (masked_bert, None, 3),
        (classifier, "SEQ_CLS", 3),
        (answerer, None, 3),
    ],
)
def test_fit_gives_the_losses_of_a_plain_loop(make, task, accumulate, tmp_path):
    torch.manual_seed(0)
    model, data = make()
    check_against_a_plain_loop(
        tmp_path, with_lora(model, task) if task else model, data, accumulate
    )


def test_a_compiled_model_accumulates_by_its_tokens_and_runs_compiled(tmp_path):
    torch.manual_seed(0)
    calls = []

    def backend(graph, _):
        return lambda *inputs: (calls.append(1), graph(*inputs))[1]

    model, data = llama()
    check_against_a_plain_loop(
        tmp_path, model, data, 2, lambda model: torch.compile(model, backend=backend)
    )
    assert calls


@pytest.mark.parametrize("task", [None, "SEQ_CLS"])
def test_a_model_that_was_loaded_in_evaluation_mode_trains_with_its_dropout(task, tmp_path):
    torch.manual_seed(0)
    model, data = classifier(dropout=0.3)
    model.eval()
    check_against_a_plain_loop(tmp_path, with_lora(model, task) if task else model, data, 1)
