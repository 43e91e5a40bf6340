"""Transforms for `fb.Loader`, with torchvision's names and arguments.

They describe work and do none: a loader compiles the list into a plan, and decodes only the pixels
that the plan needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
