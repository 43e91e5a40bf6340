"""Refuse the arguments of a `Trainer` that a `Loader` would override or ignore."""

from collections.abc import Mapping
from typing import Any

from transformers import DefaultDataCollator, default_data_collator

from forebay.errors import UsageError
from forebay.hf.devices import refuse_data_parallel
from forebay.loader.loader import Loader
from forebay.loader.view import LoaderView

_FOR_DATALOADERS = {
    "dataloader_num_workers": "Give the loader workers= or processes=",
    "dataloader_prefetch_factor": "The loader reads as far ahead as its memory= allows",
    "dataloader_multiprocessing_context": "The loader's processes= are always spawned",
}
_FOR_TRL_DATASETS = {
    **dict.fromkeys(("packing", "eval_packing", "padding_free"), "Give the loader pack_to="),
    **dict.fromkeys(
        ("assistant_only_loss", "completion_only_loss"), "Let fb.pack(tokenizer=) make the labels"
    ),
    "max_length": 'Give the loader max_tokens= or pack_to=, with overflow="truncate"',
    "pad_to_multiple_of": None,
    "shuffle_dataset": "Give the loader shuffle=True",
}


def _is_set(args: Any, name: str) -> bool:
    field = args.__dataclass_fields__.get(name)
    return field is not None and getattr(args, name) != field.default


def _refuse(argument: str, remedy: str) -> UsageError:
    return UsageError(
        f"{argument} has no effect on an fb.Loader.\n{remedy}, and leave it out here."
    )


def _has_other_datasets(*given: Any) -> bool:
    datasets = (
        each for one in given for each in (one.values() if isinstance(one, dict) else [one])
    )
    return any(not (each is None or isinstance(each, Loader)) for each in datasets)


def check_arguments(
    trainer: Any, loader: Loader, given: Mapping[str, Any], *, is_training: bool
) -> None:
    """An argument is let through if the loader agrees with it, or if another dataset uses it."""
    args, view = trainer.args, LoaderView(loader)
    ranks = view.batching.rank, view.batching.world_size
    if ranks != (args.process_index, args.world_size):
        raise UsageError(
            f"The loader is rank {ranks[0]} of {ranks[1]}, and the Trainer is rank "
            f"{args.process_index} of {args.world_size}.\nLeave rank= and world_size= out of the "
            "loader, and start several ranks with torchrun or accelerate launch."
        )
    if view.arguments["with_index"]:
        raise UsageError("A model takes no indices. Leave with_index= out of the loader.")
    if view.rule.token_limit:  # It would average the GPUs' means, whatever their numbers of labels.
        refuse_data_parallel(args, "weight a loss by its labels")
    if is_training:
        _check_order(args, view)
    size = "per_device_train_batch_size" if is_training else "per_device_eval_batch_size"
    is_used = not is_training and _has_other_datasets(trainer.eval_dataset)
    if _is_set(args, size) and getattr(args, size) != loader.batch_size and not is_used:
        remedy = f"Give it to the loader, whose batch_size is {loader.batch_size}"
        if view.rule.max_tokens:
            remedy = "Choose the size of a batch with the loader's max_tokens="
        raise _refuse(f"{size}={getattr(args, size)}", remedy)
    if not _has_other_datasets(trainer.train_dataset, trainer.eval_dataset):
        _check_batch_making(args, view, given)


def _check_order(args: Any, view: LoaderView) -> None:
    if args.dataloader_drop_last and not view.arguments["drop_last"]:
        raise _refuse("dataloader_drop_last=True", "Give the loader drop_last=True")
    if args.data_seed not in (None, view.arguments["seed"]):
        raise _refuse(f"data_seed={args.data_seed}", f"Give the loader seed={args.data_seed}")
    strategy = args.train_sampling_strategy
    if strategy != "random" and (strategy != "sequential" or view.arguments["shuffle"]):
        remedy = "Choose the order with shuffle=, or group by length with max_tokens="
        raise _refuse(f"train_sampling_strategy={strategy!r}", remedy)
    if args.auto_find_batch_size:
        raise _refuse("auto_find_batch_size=True", "Give the loader a batch_size that fits")


def _check_batch_making(args: Any, view: LoaderView, given: Mapping[str, Any]) -> None:
    collator = given.get("data_collator")
    only_stacks = collator is default_data_collator or type(collator) is DefaultDataCollator
    if not (collator is None or only_stacks or collator is view.arguments["collate"]):
        raise _refuse("data_collator", "Give it to the loader as collate=")
    for name, remedy in _FOR_DATALOADERS.items():
        if _is_set(args, name):
            raise _refuse(f"{name}={getattr(args, name)!r}", remedy)
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            raise _refuse(f"{name}=True", "Give the loader the batch_size of one rank")
    prepared = "Prepare the samples before they reach the loader"
    if given.get("formatting_func"):
        raise _refuse("formatting_func", prepared)
    for name, instead in _FOR_TRL_DATASETS.items():
        if _is_set(args, name) and getattr(args, name):
            raise _refuse(f"{name}={getattr(args, name)!r}", instead or prepared)
