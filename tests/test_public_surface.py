import surface
from making import ROOT, python


def test_names_signatures_and_flags_are_pinned():
    assert list(surface.pinned()) == (ROOT / "tests/fixtures/surface.txt").read_text().splitlines()


def test_every_name_parameter_flag_and_default_of_the_first_release_is_still_there():
    def parts(lines):
        for line in lines:
            head, _, default = line.partition(" = ")
            name, _, parameters = head.partition("(")
            yield name, default  # A flag's default follows " = ". A parameter's is in its text.
            # What comes before `*` may be given by its place, and so may only gain at its end.
            by_place, _, by_name = parameters.rstrip(")").partition("*, ")
            places = [each for each in by_place.rstrip(", ").split(", ") if each[:2] != "**"]
            yield from ((name, *place) for place in enumerate(places) if place[1])
            yield from ((name, each) for each in by_name.split(", ") if each)

    first = (ROOT / "tests/fixtures/surface-v1.txt").read_text().splitlines()
    in_the_changelog = {("fb.fit", "output='run'"), ("fb.pack", "exif_rotate=False")}
    in_the_changelog.add(("forebay pack --exif-rotate", "False"))
    # These defaults hold for images and the plain perceptron. The network for tables has its own.
    by_task = {("forebay train --batch-size", "128"), ("forebay train --schedule", "cosine")}
    assert set(parts(first)) - set(parts(surface.pinned())) == in_the_changelog | by_task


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
