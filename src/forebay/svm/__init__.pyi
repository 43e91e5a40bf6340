from ._classifiers import SVC as SVC
from ._classifiers import NuSVC as NuSVC
from ._exchange import load_model as load_model
from ._exchange import save_model as save_model
from ._regressors import SVR as SVR
from ._regressors import NuSVR as NuSVR
from ._regressors import OneClassSVM as OneClassSVM
