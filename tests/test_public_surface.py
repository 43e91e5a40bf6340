import pytest
from making import python

import forebay as fb

NAMES = {
    fb: "Budget Dataset ForebayError Image Loader Mask Pool Report errors evaluate fit open pack "
    "offload predict svm transforms watch",
    fb.transforms: "CenterClip RandomClip StackFrames TenCrop UniformClips Views "
    "CenterCrop ColorJitter Normalize OnPIL RandomCrop RandomHorizontalFlip "
    "RandomResizedCrop Resize ToTensor",
    fb.svm: "NuSVC NuSVR OneClassSVM SVC SVR load_model save_model",
    fb.errors: "BudgetError DataError ForebayError ForebayWarning StallError StorageError "
    "UsageError",
}


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_the_exported_names_are_pinned(module):
    assert sorted(module.__all__) == sorted(NAMES[module].split())
    assert all(getattr(module, name) for name in module.__all__)


def test_importing_the_package_or_the_command_loads_nothing_heavy():
    code = """
        import sys, forebay, forebay.cli.app
        print(sorted({"torch", "numba", "sklearn", "numpy", "pyarrow"} & set(sys.modules)))
    """
    assert python(code) == "[]\n"


def test_numpy_batches_need_no_torch(packed, folder):
    code = """
        import sys, forebay as fb
        next(iter(fb.Loader(sys.argv[1], 4, output="numpy")))
        print(sorted({"torch", "sklearn", "pyarrow"} & set(sys.modules)))
    """
    assert python(code, folder.parent / "images.fb") == "[]\n"
