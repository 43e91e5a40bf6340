from .loading import from_pretrained as from_pretrained
from .trainer import Trainer as Trainer
