"""`hf.Trainer`: transformers' `Trainer`, for forebay's loaders and pooled models.

Every override calls the next class in the method resolution order, so that the class can be mixed
with other subclasses of `Trainer`. Transformers has no public hook for loading a checkpoint or for
counting labels, so some of the overridden methods are private ones.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from forebay.hf.arguments import check_arguments
from forebay.hf.devices import check_pool_device, refuse_data_parallel
from forebay.hf.feeds import EvaluationFeed, EvaluationMetrics, TrainingFeed, draw_as_evaluations_do
from forebay.hf.inputs import (
    InputMaker,
    Shifted,
    StandIn,
    as_counted,
    is_trls,
    loss_without_shift,
    replaced,
)
from forebay.hf.ordering import reordered
from forebay.hf.position import Position, last_whole_checkpoint
from forebay.hf.restoring import restore_optimizer, restore_weights
from forebay.hf.watching import RunWatch
from forebay.hf.weighting import is_weighted, step_count, weighted_loss
from forebay.loader.loader import Loader
from forebay.loader.view import LoaderView
from forebay.memory.offloading import offload
from forebay.memory.weights.offloading import weights_of
from forebay.train.modes import generators_kept
from forebay.train.packed_rows import Separation
from forebay.train.token_batches import check_whole_samples

if TYPE_CHECKING:
    _Stock = Any  # Its annotations admit only torch's datasets and loaders.
else:
    from transformers import Trainer as _Stock


class Trainer(_Stock):  # type: ignore[misc]
    """transformers' `Trainer`, with the same arguments, for an `fb.Loader` and a model in a pool.

        trainer = hf.Trainer(model, args, train_dataset=loader, eval_dataset=eval_loader)
        trainer.train(resume_from_checkpoint=True)

    Any dataset argument may be a `Loader`. A dict batch is passed as the model's arguments. Of an
    `(x, y)` batch, x is passed as the model's `main_input_name` and y as `labels`. Resuming does
    not reread earlier batches. Evaluation and `predict` see each sample once and in order, on any
    number of ranks.

    Checkpoints load within the pool's budget. `train` writes `report.html` to the output folder. To
    combine trainers, list this one first: `class Mine(hf.Trainer, SFTTrainer)`.
    """

    _position: Position | None = None
    _watch: RunWatch | None = None
    _resumed_from: str | None = None
    _has_restored_generators = _is_packing = False

    @functools.wraps(_Stock.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        bound = inspect.signature(super().__init__).bind(*arguments, **options)
        given = bound.arguments | options
        self._given = {name: given.get(name) for name in ("data_collator", "formatting_func")}
        loader = given.get("train_dataset")
        if isinstance(loader, Loader) and is_trls(self):
            # TRL accepts only its own kind of dataset, and looks at the first sample.
            sample = {"input_ids": [[0, 0]], "labels": [[0, 0]]}
            placeholder = sys.modules["datasets"].Dataset.from_dict(sample)
            arguments = tuple(placeholder if each is loader else each for each in arguments)
            options |= {"train_dataset": placeholder} if "train_dataset" in options else {}
            super().__init__(*arguments, **options)
            self.train_dataset = loader
        else:
            super().__init__(*arguments, **options)
        if weights_of(self.model):
            # `Trainer` may leave the move to its device for later.
            check_pool_device(self.model, self.args.device)
            refuse_data_parallel(self.args, "work on weights that are in a pool")
        if isinstance(loader, Loader):
            check_arguments(self, loader, self._given, is_training=True)
        evaluated = self.eval_dataset
        for each in evaluated.values() if isinstance(evaluated, dict) else [evaluated]:
            if isinstance(each, Loader):
                check_arguments(self, each, self._given, is_training=False)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        check_pool_device(model, device)
        super()._move_model_to_device(model, device)

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        """TRL tokenizes its datasets here."""
        if isinstance(dataset, Loader):
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)

    # Training

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(self.args.output_dir) or True
        self._position, self._watch = None, RunWatch(self.train_dataset)
        try:
            output = super().train(resume_from_checkpoint, *arguments, **options)
            folder, history = Path(self.args.output_dir), self.state.log_history
            self._watch.write_report(folder, history, writes=self.args.should_save)
        finally:
            self._position, self._watch = None, None
        return output

    def _check_packing(self, *datasets: Any) -> None:
        for dataset in datasets:
            if isinstance(dataset, dict):
                self._check_packing(*dataset.values())
            elif isinstance(dataset, Loader) and (view := LoaderView(dataset)).rule.pack_to:
                InputMaker(self, view).check_packing()
                self._is_packing = True

    def get_train_dataloader(self) -> Any:
        self._check_packing(self.train_dataset, self.eval_dataset)
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        check_arguments(self, self.train_dataset, self._given, is_training=True)
        return TrainingFeed(self, self.train_dataset)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if isinstance(dataloader, TrainingFeed):
            self._position = Position(dataloader, args.gradient_accumulation_steps)
        return super().set_initial_training_values(args, dataloader)

    def num_examples(self, dataloader: Any) -> Any:
        is_ours = isinstance(dataloader, TrainingFeed)
        return dataloader.view.epoch_size if is_ours else super().num_examples(dataloader)

    def get_total_train_batch_size(self, args: Any) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_total_train_batch_size(args)
        feed = TrainingFeed(self, self.train_dataset)
        mean = feed.view.epoch_size / max(len(feed), 1)  # Batches may differ in size.
        return round(mean * args.gradient_accumulation_steps)

    def _run_epoch(self, *arguments: Any, **options: Any) -> None:
        try:
            super()._run_epoch(*arguments, **options)
        finally:
            if self._watch:
                self._watch.end_epoch()

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *arguments: Any) -> Any:
        if self._position:
            self._position.note_fetch(self.state.global_step)
            draw_as_evaluations_do(self, self._position.steps_per_epoch)
        batches = self._watch.timed(epoch_iterator) if self._watch else epoch_iterator
        return super().get_batch_samples(batches, *arguments)

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        loss = super().training_step(*arguments, **options)
        if self._watch:
            self._watch.add_loss(self.state.global_step + 1, loss)
        return loss

    def _phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._watch.watched.phase(name) if self._watch else contextlib.nullcontext()

    # The loss

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if batch_samples and is_weighted(batch_samples[0]):
            return step_count(self, batch_samples, device)
        return super()._get_num_items_in_batch(list(map(as_counted, batch_samples)), device)

    def compute_loss_context_manager(self) -> Any:
        stack = super().compute_loss_context_manager()
        if weights := weights_of(self.model):
            stack.enter_context(offload(weights.pool))
        if self._is_packing:
            stack.enter_context(Separation(self.model).uncached())
        return stack

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if is_weighted(inputs):
            return self._token_loss(model, inputs, return_outputs, num_items_in_batch)
        with contextlib.ExitStack() as stack:
            if isinstance(inputs, Shifted):
                labels = inputs["labels"]
                stack.enter_context(loss_without_shift(self, model, labels, num_items_in_batch))
            if isinstance(inputs, StandIn) and isinstance(num_items_in_batch, torch.Tensor):
                num_items_in_batch = num_items_in_batch.clamp(min=1)
            result = super().compute_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        return result * 0 if isinstance(inputs, StandIn) and not return_outputs else result

    def _token_loss(self, model: Any, inputs: Any, return_outputs: bool, total: Any) -> Any:
        compute_loss = super().compute_loss

        def compute(inputs: Any, count: Any) -> Any:
            result = compute_loss(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=count
            )
            return result if return_outputs else (result, None)

        is_step = total is not None and self.model.training
        loss, outputs = weighted_loss(self, compute, inputs, total, is_step=is_step)
        return (loss, outputs) if return_outputs else loss

    # Checkpoints

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with self._phase("checkpoint"):
            super()._save_checkpoint(*arguments, **options)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._position and self.args.should_save:
            self._position.save(output_dir, self.state.global_step)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> Any:
        self._resumed_from, self._has_restored_generators = resume_from_checkpoint, False
        done = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        if self._position and resume_from_checkpoint and not self.args.ignore_data_skip:
            return self._position.restore(resume_from_checkpoint, *done)
        return done

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, TrainingFeed):
            return super().get_resumed_dataloader(dataloader, num_batches)
        # The stock Trainer restores them after fetching a step's batches, which may draw too.
        self._load_rng_state(self._resumed_from)
        self._has_restored_generators = True
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._has_restored_generators:
            super()._load_rng_state(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not restore_weights(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()  # The first rank may still be writing it.
        if not restore_weights(self, self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (checkpoint and restore_optimizer(self, checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)

    # Evaluation

    def _evaluation_feed(self, loader: Loader) -> EvaluationFeed:
        check_arguments(self, loader, self._given, is_training=False)
        self._check_packing(loader)
        return EvaluationFeed(self, loader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if isinstance(dataset, Loader):
            return self._evaluation_feed(dataset)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            check_whole_samples(LoaderView(test_dataset), test_dataset.dataset)
            return self._evaluation_feed(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._phase("evaluation"))
            if self._position:  # A resumed run skips an evaluation that followed its checkpoint.
                stack.enter_context(generators_kept(self.args.device))
            if isinstance(dataloader, EvaluationFeed):
                return self._evaluate_feed(dataloader, *arguments, **options)
            return super().evaluation_loop(dataloader, *arguments, **options)

    def _evaluate_feed(
        self,
        feed: EvaluationFeed,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        feed.keeps_predictions, compute_metrics = not prediction_loss_only, self.compute_metrics

        def compute_in_order(prediction: Any) -> Any:
            if (order := feed.order()) is not None:
                names = "predictions", "label_ids", "inputs", "losses"
                parts = {name: reordered(getattr(prediction, name), order) for name in names}
                prediction = type(prediction)(**parts)
            return compute_metrics(prediction)

        with contextlib.ExitStack() as stack:
            predict = functools.partial(feed.predict, self.prediction_step)
            stack.enter_context(replaced(self, "prediction_step", predict))
            stack.enter_context(replaced(self, "gather_function", feed.gather))
            if compute_metrics and not self.args.batch_eval_metrics:
                stack.enter_context(replaced(self, "compute_metrics", compute_in_order))
            # Each rank's loss is weighted by its own samples, so it must be a mean over them.
            stack.enter_context(replaced(self.args, "average_tokens_across_devices", False))
            output = super().evaluation_loop(
                feed,
                description,
                prediction_loss_only=prediction_loss_only,
                ignore_keys=ignore_keys,
                metric_key_prefix=metric_key_prefix,
            )
        if (order := feed.order()) is not None:
            output = output._replace(
                predictions=reordered(output.predictions, order),
                label_ids=reordered(output.label_ids, order),
            )
        if feed.view.rule.token_limit and (loss := feed.loss_by_labels()) is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        samples = torch.tensor([feed.samples], device=self.args.device)
        return output._replace(
            num_samples=int(self.accelerator.gather(samples).sum()),
            metrics=EvaluationMetrics(output.metrics, metric_key_prefix, feed.steps),
        )
