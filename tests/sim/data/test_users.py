"""What keeps a user whole, and the model's shape independent of any one user."""

import numpy as np
import pytest

from source_files import assert_same, load, noted, refusal, visits, write, write_leaf


def test_declared_values_fix_the_shape_in_their_order():
    declared = {"classes": ["Yes", "no", "perhaps"], "categories": {"Colour": ["RED", "blue"]}}
    without, with_rare = (load(visits(rare), **declared) for rare in (False, True))
    for data in without, with_rare:
        assert data.feature_names == ["x", "colour=RED", "colour=blue"]
        assert (data.classes, data.labels[:3].tolist()) == (3, [1, 1, 0])
    assert with_rare.features[[0, 1, -1]].tolist() == [[0, 1, 0], [0.25, 0, 1], [1, 0, 0]]
    assert noted(with_rare, "no feature to the undeclared values 'mauve'")


@pytest.mark.parametrize("classes", [range(10), np.arange(10), [f"0{k}.0" for k in range(10)]])
def test_a_declared_class_needs_no_row(classes):
    data = load({"x": np.eye(2), "y": [7.0, 7.0], "client": [1, 2]}, classes=classes)
    assert (data.classes, data.labels.tolist()) == (10, [7, 7])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"classes": ["no", "yes"]}, "the labels 'perhaps' are not in data.classes"),
        ({"classes": ["NO", "No", "yes", "perhaps"]}, "the labels 'no' are not"),
        ({"classes": [1, "1.0"]}, "data.classes lists '1' twice"),
        ({"categories": {"color": ["red"]}}, "Did you mean 'colour'"),
        ({"categories": {"label": ["no"]}}, "is the label. Declare data.classes"),
    ],
)
def test_a_declaration_that_does_not_fit_is_refused(keys, message):
    assert message in refusal(visits(rare=True), **keys)


def shards(folder, *spellings):
    for name, spelt in zip("ab", spellings, strict=True):
        rows = "".join(f'"{spelt(k)}",{k % 7}.5,{k % 2}\n' for k in range(1001, 1051))
        write(folder / f"{name}.csv", "user,x,label\n" + rows)
    return folder


@pytest.mark.parametrize("spelt", ["{}.0", "{}.00", "{},0", " {} "])
def test_a_whole_number_is_one_user_however_it_ends(tmp_path, spelt):
    data = load(shards(tmp_path / "a", str, spelt.format), test_fraction=0.3)
    assert len(data.counts) == 50
    assert_same(data, load(shards(tmp_path / "b", str, str), test_fraction=0.3))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("{}", "{:06}"),
        ("{}", "{:,}"),
        ("{}", "{}.000"),
        ("{}", "+{}"),
        ("{}", "{}e0"),
        ("user{}", "User{}"),
        ("a {}", "a\u00a0 {}"),
        ("{:032x}", "00000000-0000-0000-0000-{:012X}"),
    ],
)
def test_ids_that_each_file_spells_its_own_way_are_refused(tmp_path, one, other):
    reason = refusal(shards(tmp_path, one.format, other.format))
    assert repr(one.format(1001)) in reason
    assert repr(other.format(1001)) in reason
    assert len(load(tmp_path, exact_ids=True).counts) == 100


def test_leaf_shards_follow_the_same_rules(tmp_path):
    write_leaf(tmp_path / "a.json", {"7": ([[1]], [0]), "8": ([[2]], [1])})
    write_leaf(tmp_path / "b.json", {"7.0": ([[3]], [0])})
    assert load(tmp_path).counts.tolist() == [2, 1]
    write_leaf(tmp_path / "b.json", {"007": ([[3]], [0])})
    assert "'007' and '7' look like one user" in refusal(tmp_path)


@pytest.mark.parametrize("ids", [("u7", "U7"), ("007", "7"), ("1000", '"1,000"'), ("ß", "SS")])
def test_ids_that_one_file_spells_in_two_ways_are_refused_with_both_cures(tmp_path, ids):
    path = write(tmp_path / "a.csv", "user,x,label\n{},2.5,0\n{},3.5,1\n".format(*ids))
    assert "Write each user's id in one way; or" in refusal(path)
    assert "data.exact_ids = true" in refusal(path)
    assert len(load(path, exact_ids=True).counts) == 2


def test_a_rounded_id_is_refused(tmp_path):
    path = write(tmp_path / "a.csv", "user,x,label\n1.23457E+17,2.5,0\n7,3.5,1\n")
    assert "'1.23457E+17' has been rounded" in refusal(path)
