"""Load and train the models of Hugging Face's transformers inside a memory budget.

It needs the extra `hf`: pip install "forebay[hf]".
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
