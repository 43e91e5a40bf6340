"""`hf.Trainer` on a GPU, or on the stand-in."""

import gc
from unittest import mock

import pytest
import torch

import forebay as fb
from forebay.errors import UsageError

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:.*shadow buffer is full")

IDS = torch.randint(2000, (16, 16), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]


def gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 2000, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.loss_type = "ForCausalLM"
    return model


def settings(folder, device="cpu", **options):
    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    usual = {"logging_steps": 1, "learning_rate": 1e-2, "train_sampling_strategy": "sequential"}
    args = transformers.TrainingArguments(
        str(folder), use_cpu=device == "cpu", **quiet | usual | options
    )
    args._n_gpu = min(args.n_gpu, 1)
    return args


def losses(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.fixture(autouse=True)
def quick_collections():
    """Each run collects garbage, which would walk through all of transformers' objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_a_pooled_model_trains_and_resumes_as_the_stock_trainer_does(precision, gpu, tmp_path):
    from forebay import hf

    if precision and not gpu.is_real:
        pytest.skip("the stand-in does not have CUDA's autocast")
    options = {"max_steps": 2, "save_steps": 1, **({precision: True} if precision else {})}
    args = settings(tmp_path / "stock", gpu.device, save_strategy="no", **options)
    (stock := transformers.Trainer(gpt(), args, train_dataset=ROWS)).train()
    gpt().save_pretrained(tmp_path / "model")
    gpu.delay_copies()
    for checkpoint in None, str(tmp_path / "ours/checkpoint-1"):
        with fb.Pool("1MB", device=gpu.device, host_memory="20MB") as pool:
            model = hf.from_pretrained(
                transformers.GPT2LMHeadModel, tmp_path / "model", memory=pool
            )
            model.loss_type, args = (
                "ForCausalLM",
                settings(tmp_path / "ours", gpu.device, **options),
            )
            ours = hf.Trainer(model, args, train_dataset=fb.Loader(ROWS, 8, device=gpu.device))
            ours.train(checkpoint)
            assert pool.stats.to_dict()["evict"]["count"]
        assert losses(ours) == pytest.approx(losses(stock), rel=1e-2 if precision else 1e-4)


@pytest.mark.parametrize("places", [True, False])
def test_a_pool_for_another_device_is_refused_before_the_model_moves(places, tmp_path):
    from forebay import hf

    model, args = fb.offload_weights(gpt(), fb.Pool("1MB")), settings(tmp_path)
    with (
        mock.patch.multiple(type(args), device=torch.device("meta"), place_model_on_device=places),
        pytest.raises(UsageError, match=r'(?s)is for cpu.*device="meta".*use_cpu=True'),
    ):
        hf.Trainer(model, args, train_dataset=ROWS)
    assert {each.device.type for each in model.parameters()} == {"cpu"}


def test_data_parallel_is_refused_where_it_would_go_wrong(tmp_path):
    from forebay import hf

    (args := settings(tmp_path))._n_gpu = 4
    hf.Trainer(gpt(), args, train_dataset=fb.Loader(ROWS, 8))
    with pytest.raises(UsageError, match=r"(?s)in a pool.*--nproc-per-node 4"):
        hf.Trainer(fb.offload_weights(gpt(), fb.Pool("1MB")), args, train_dataset=ROWS)
    pack = fb.pack([{"input_ids": ids} for ids in IDS.numpy()], tmp_path / "pack", workers=1)
    with pytest.raises(UsageError, match="by its labels"):
        hf.Trainer(gpt(), args, train_dataset=fb.Loader(pack, max_tokens=64))


def test_weighting_a_loss_by_its_labels_never_waits_for_the_device():
    from forebay.hf.inputs import Tokens
    from forebay.hf.weighting import weighted_loss

    def compute(inputs, count):
        return inputs["labels"].float().mean(), None

    ids = IDS.to("meta")  # It has no values to wait for.
    trainer = mock.Mock(model=gpt(), compute_loss_func=None, args=mock.Mock(world_size=1))
    inputs = Tokens(input_ids=ids, labels=ids)
    assert weighted_loss(trainer, compute, inputs, None, is_step=True)[0].is_meta
