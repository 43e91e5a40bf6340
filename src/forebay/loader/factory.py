"""Choose the producer and the processes that a loader's dataset and transforms need."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from forebay.data.codecs.attached import AttachedCodec
from forebay.data.codecs.tokens import is_tokenized
from forebay.data.dataset import Dataset
from forebay.data.spec import Spec
from forebay.data.stores.rows import as_rows
from forebay.errors import UsageError
from forebay.loader.output import Output
from forebay.loader.producers.dataset import DatasetProducer, describe_item
from forebay.loader.producers.protocol import Producer
from forebay.loader.producers.records import RecordProducer
from forebay.loader.producers.rows import RowProducer
from forebay.loader.producers.tokens import TokenProducer
from forebay.loader.sampling.batch_rule import BatchRule
from forebay.transforms._plan import Plan

if TYPE_CHECKING:
    from forebay.loader.processes.child import ProcessJob


def make_producer(
    dataset: Any,
    native: Dataset | None,
    plan: Plan,
    output: Output,
    *,
    collate: Any,
    processes: int,
    rule: BatchRule,
) -> Producer:
    """`native` is the dataset if it is forebay's."""
    if output.streams and plan.entries and not collate:  # `collate` must get finished samples.
        plan = Plan(plan.entries, plan.spec, leaves_endings=True)
    if native is None:
        return DatasetProducer(dataset, plan, collates=not collate, processes=processes)
    store = native._store
    if rule.token_limit:
        _check_nothing_changes_tokens(rule, plan, collate)
    if rule.token_limit or (is_tokenized(store.spec) and not (plan.entries or collate)):
        return TokenProducer(store, plan, rule)
    if (rows := as_rows(store)) and not plan.entries:
        return RowProducer(rows, plan)
    return RecordProducer(store, plan)


def _check_nothing_changes_tokens(rule: BatchRule, plan: Plan, collate: Any) -> None:
    if plan.entries or collate:
        given = "collate" if collate else "transform"
        raise UsageError(
            f"{rule.grouped_by}= copies tokens straight into their places in the batch, so it "
            f"cannot go with {given}=.\nLeave {given}= out, and change each batch in your loop."
        )


def job_for_processes(
    dataset: Any, native: Dataset | None, plan: Plan, collate: Any
) -> "tuple[ProcessJob, Callable[[int], str]]":
    """Return the job that each process copies, and the function that describes a sample."""
    from forebay.loader.processes.child import ProcessJob

    if native is None:
        job = ProcessJob(dataset, plan.entries, plan.spec, bool(collate), plan.leaves_endings)
        return job, functools.partial(describe_item, dataset)
    if not plan.has_functions:
        raise UsageError(
            "processes= has nothing to run: this data and these transforms are forebay's own, and "
            "run on threads without the GIL. Leave it out."
        )
    job = ProcessJob(None, plan.entries, plan.spec, False, plan.leaves_endings)
    return job, native._store.describe_sample


def added_fields(spec: Spec | None) -> list[str]:
    """The fields that come from `with_field`, whose arrays the user may change."""
    fields = spec.fields if spec else ()
    return [field.name for field in fields if field.codec == AttachedCodec.name]


def check_mixing(plan: Plan, collate: Any) -> None:
    if not plan.mixing:
        return
    step = plan.mixing[0].name
    if collate:
        raise UsageError(
            f"{step} mixes the batch that the loader stacks, so it cannot go with collate=. "
            "Leave one of them out."
        )
    if attached := added_fields(plan.spec):
        raise UsageError(
            f"{step} mixes images and labels, and the field {attached[0]} would still describe the "
            "unmixed sample.\nMix all of them in your loop, or leave one of the two out."
        )
