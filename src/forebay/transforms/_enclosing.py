"""The steps around the translation of a `Compose` that has rules for boxes and keypoints."""

from forebay.transforms._sample import Sample
from forebay.transforms._step import Step


class Opening(Step):
    """The first step. If its entry has an original, that does all up to the `Closing`."""

    _shown_as = ""


class Closing(Step):
    """The last step, which also changes each sample once its run of transforms is over."""

    _shown_as = ""
    _leaves_pixels = True

    @property
    def _leaves_pixel_units(self) -> bool:
        """Whether boxes and keypoints are still x and y in pixels, so that they can be moved."""
        return True

    def _finish(self, sample: Sample) -> None:
        raise NotImplementedError
