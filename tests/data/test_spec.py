import pytest

from forebay.data.spec import Field, Role, Spec


@pytest.mark.parametrize(
    ("names", "named", "sample"),
    [
        (["x"], False, 0),
        (["x"], True, {"x": 0}),
        (["x", "y"], False, (0, 1)),
        (["x.a", "x.b"], False, {"a": 0, "b": 1}),
        (["x", "y.boxes", "y.more.ids"], False, (0, {"boxes": 1, "more": {"ids": 2}})),
        (["a.b", "c", "a.d"], True, {"a": {"b": 0, "d": 2}, "c": 1}),
    ],
)
def test_each_value_lies_at_the_path_of_its_field(names, named, sample):
    spec = Spec(tuple(Field(name, "") for name in names), named)
    assert spec.sample(list(range(len(names)))) == sample
    for number, path in enumerate(spec.paths):
        value = sample
        for key in path:
            value = value[key]
        assert value == number


def test_the_label_is_the_field_that_says_so():
    image, label = Field("x", "", Role.IMAGE), Field("y", "", is_label=True)
    assert Spec((image, label)).label is label
    assert Spec((image,)).label is None
