from . import errors as errors
from . import svm as svm
from . import transforms as transforms
from .data.concat import concat as concat
from .data.dataset import Dataset as Dataset
from .data.dataset import open as open
from .data.marks import Boxes as Boxes
from .data.marks import Flow as Flow
from .data.marks import Image as Image
from .data.marks import Keypoints as Keypoints
from .data.marks import Mask as Mask
from .data.marks import Video as Video
from .data.packing.packer import pack as pack
from .data.tokens import tokens as tokens
from .diagnosis.report import Report as Report
from .diagnosis.watching import watch as watch
from .errors import ForebayError as ForebayError
from .loader.loader import Loader as Loader
from .memory.budget import Budget as Budget
from .memory.offloading import offload as offload
from .memory.pool import Pool as Pool
from .memory.weights.offloading import offload_weights as offload_weights
from .train.fitting import fit as fit
from .train.state_file import save_weights as save_weights
from .train.trained import evaluate as evaluate
from .train.trained import predict as predict

__version__: str
