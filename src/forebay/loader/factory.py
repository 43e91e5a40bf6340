"""Choose the producer and the processes that a loader's data and steps call for."""

import functools
from typing import TYPE_CHECKING, Any

from forebay.data.codecs.attached import AttachedCodec
from forebay.data.dataset import Dataset
from forebay.data.stores.rows import as_rows
from forebay.errors import UsageError
from forebay.loader.from_dataset import DatasetProducer, place_in
from forebay.loader.from_records import RecordProducer
from forebay.loader.from_rows import RowProducer
from forebay.loader.output import Output
from forebay.loader.producer import Producer
from forebay.transforms._plan import Plan

if TYPE_CHECKING:
    from forebay.loader.processes import Processes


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


def make_processes(
    dataset: Any, own: Dataset | None, plan: Plan, *, collate: Any, processes: int, timeout: float
) -> "Processes | None":
    if not processes:
        return None
    from forebay.loader.child import Job
    from forebay.loader.processes import Processes

    if own is None:
        job = Job(dataset, plan.entries, plan.spec, bool(collate))
        return Processes(processes, job, functools.partial(place_in, dataset), timeout)
    if not plan.has_functions:
        raise UsageError(
            "processes= has nothing to run: this data and these steps are forebay's own, and "
            "run on threads without the GIL. Leave it out."
        )
    job = Job(None, plan.entries, plan.spec, False)
    return Processes(processes, job, own._store.place, timeout)


def check_mixing(plan: Plan, collate: Any) -> None:
    if not plan.mixing:
        return
    step, fields = plan.mixing[0].name, plan.spec.fields if plan.spec else ()
    if collate:
        raise UsageError(
            f"{step} mixes the batch that the loader stacks, so it cannot go with collate=. "
            "Leave one of them out."
        )
    if attached := [field.name for field in fields if field.codec == AttachedCodec.name]:
        raise UsageError(
            f"{step} mixes images and labels, and the field {attached[0]} would still describe the "
            "unmixed sample.\nMix all of them in your loop, or leave one of the two out."
        )
