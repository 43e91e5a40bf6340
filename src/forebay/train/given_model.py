"""Checks whether a run's checkpoint may replace the weights of the model given to `fb.fit`.

A script that is started again draws new random weights, so other weights alone do not make another
job. They do when they are frozen, or when the run is finished and nothing would train them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from forebay.errors import UsageError
from forebay.loader.view import view_of
from forebay.train.counts import Counts
from forebay.train.description import bare, trained_names
from forebay.train.fingerprints import digest_of
from forebay.train.resumable_loader import epochs_done
from forebay.train.run_folder import WEIGHTS_NAME, RunFolder
from forebay.train.settings import Settings

# An unseeded process has a seed of 64 random bits.
_LARGEST_CHOSEN_SEED = 2**32
# PEFT keeps a frozen copy of a new head here, which is random and is never used.
_UNUSED = ".original_module."


class GivenModel:
    """Digests of the weights that `fb.fit` was given."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        model = bare(model)
        state, trained = model.state_dict(), set(trained_names(model, optimizer))
        self._names = [name for name, _ in model.named_parameters() if name in state]
        self._frozen = [name for name in self._names if name not in trained and _UNUSED not in name]
        seed = torch.initial_seed()
        self.start = self._digests(state) | {
            "seed": seed if seed < _LARGEST_CHOSEN_SEED else None,
            "generator": digest_of(torch.get_rng_state()),
        }
        """What `job.yaml` keeps of the model that a run began with."""

    def _digests(self, state: Mapping[str, Any]) -> dict[str, Any]:
        digests = {name: digest_of(state.get(name)) for name in self._names}
        frozen = [digests[name] for name in self._frozen]
        return {"weights": digest_of(digests), "frozen": digest_of(frozen)}

    def check(
        self, folder: RunFolder, stored: Mapping[str, Any], loader: Any, settings: Settings
    ) -> None:
        """Raise unless `stored`, the job with checkpoints in `folder`, belongs to this model."""
        began, given = stored.get("start", {}), self.start
        if began.get("weights") == given["weights"] or not (state := folder.outline()):
            return
        saved = self._digests(state["model"])
        averaged = self._digests({**state["model"], **state.get("average", {})})
        if given["weights"] in (saved["weights"], averaged["weights"]):
            return
        remedy = (
            "To train this model, give a new output=, or leave output= out. To go on with the run, "
            f"first load {folder.path / WEIGHTS_NAME} into the model, or seed the script as before."
        )
        # Weights that changed without a gradient, such as a teacher's average, are not frozen.
        if began.get("frozen") == saved["frozen"] != given["frozen"]:
            raise UsageError(
                f"{folder.path} holds another job: the model's frozen weights have other values.\n"
                f"{remedy}"
            )
        counts, at = Counts(**state["counts"]), state["loader"]
        done = epochs_done(view_of(loader), len(loader), at["epoch"], at["position"])
        was_finished = counts.is_finished(done, stored.get("epochs"), stored.get("max_steps"))
        if counts.is_finished(done, settings.epochs, settings.max_steps) or (
            was_finished and not self._may_be_drawn_again(began)
        ):
            raise UsageError(
                f"{folder.path} holds a finished run, whose weights would replace this model's: "
                f"it has neither the run's first weights nor its last.\n{remedy}"
            )

    def _may_be_drawn_again(self, began: Mapping[str, Any]) -> bool:
        """Whether the run's own script could have made these weights, by drawing new ones."""
        return not began or (
            began["seed"] == self.start["seed"] and began["generator"] != self.start["generator"]
        )
