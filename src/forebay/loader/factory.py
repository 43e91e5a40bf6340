"""Choose the producer and the processes that a loader's data and steps call for."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from forebay.data.codecs.attached import AttachedCodec
from forebay.data.dataset import Dataset
from forebay.data.spec import Spec
from forebay.data.stores.rows import as_rows
from forebay.errors import UsageError
from forebay.loader.output import Output
from forebay.loader.producers.dataset import DatasetProducer, place_in
from forebay.loader.producers.protocol import Producer
from forebay.loader.producers.records import RecordProducer
from forebay.loader.producers.rows import RowProducer
from forebay.transforms._plan import Plan

if TYPE_CHECKING:
    from forebay.loader.processes.child import Job


def make_producer(
    dataset: Any, own: Dataset | None, plan: Plan, output: Output, *, collate: Any, processes: int
) -> Producer:
    """`own` is the data set if it is forebay's. `output` may take over a final scaling."""
    if own is None:
        return DatasetProducer(dataset, plan, collates=not collate, processes=processes)
    store = own._store
    if (rows := as_rows(store)) and not plan.entries:
        return RowProducer(rows, plan)
    is_for_gpu = output.streams and not collate and store.spec.is_labelled_image
    if is_for_gpu and (split := plan.without_scaling()):
        plan, scaling = split
        output.normalise_on_device(scaling)
    return RecordProducer(store, plan)


def job_for_processes(
    dataset: Any, own: Dataset | None, plan: Plan, collate: Any
) -> "tuple[Job, Callable[[int], str]]":
    """What the processes get a copy of, and the function that names a sample."""
    from forebay.loader.processes.child import Job

    if own is None:
        job = Job(dataset, plan.entries, plan.spec, bool(collate))
        return job, functools.partial(place_in, dataset)
    if not plan.has_functions:
        raise UsageError(
            "processes= has nothing to run: this data and these transforms are forebay's own, and "
            "run on threads without the GIL. Leave it out."
        )
    return Job(None, plan.entries, plan.spec, False), own._store.place


def added_fields(spec: Spec | None) -> list[str]:
    """The fields that come from `with_field`, whose arrays the user may change."""
    return (
        [field.name for field in spec.fields if field.codec == AttachedCodec.name] if spec else []
    )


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
