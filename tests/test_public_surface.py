import surface
from making import ROOT, python


def test_names_signatures_and_flags_are_pinned():
    assert list(surface.pinned()) == (ROOT / "tests/fixtures/surface.txt").read_text().splitlines()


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
