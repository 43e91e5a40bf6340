"""Train on more than fits in memory, at the speed of data that fits.

The public names are the ones here, and in `forebay.transforms`, `forebay.svm`, `forebay.hf` and
`forebay.errors`.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
