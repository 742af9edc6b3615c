"""The federated formats, arrays, and how rows are held out and dealt."""

import hashlib
import pickle
import sys

import numpy as np
import pytest

from fedbound.sim.config.data import Data
from fedbound.sim.data.federation import load_federation

from source_files import (
    assert_same,
    load,
    noted,
    pixels,
    png,
    refusal,
    scaled,
    write,
    write_idx_pair,
    write_images,
    write_leaf,
    write_tff,
)

USERS = {"b": ([[1, 2], [3, 4.5]], [3.0, 0.0]), "a": ([[5, 6]], [3])}


def test_a_leaf_file_is_read_whole(tmp_path):
    data = load(write_leaf(tmp_path / "all.json", USERS | {"c": ([], [])}, hierarchies=[]))
    assert (data.client_names, data.counts.tolist()) == (["a", "b"], [1, 2])
    assert data.features.tolist() == [[5, 6], [1, 2], [3, 4.5]]
    assert (data.class_names, data.labels.tolist()) == (["0", "3"], [1, 1, 0])
    assert noted(data, "clients with no rows: 'c'")
    assert noted(data, "keys 'hierarchies'")


def test_leaf_shards_are_joined_by_id(tmp_path):
    write_leaf(tmp_path / "train/all_data_0_train_9.json", {"b": USERS["b"]})
    write_leaf(tmp_path / "train/all_data_1_train_9.json", {"a": USERS["a"]})
    write_leaf(tmp_path / "all_data/all_data_0.json", USERS)
    test = {"z": ([[7, 7]], [0]), "b": ([[8, 8]], [3]), "a": ([[9, 9]], [5])}
    write_leaf(tmp_path / "test/all_data_0_test_9.json", test)
    data = load(tmp_path, test_fraction=0.5)
    assert (data.client_names, data.counts.tolist()) == (["a", "b"], [1, 2])
    assert data.features.tolist() == [[5, 6], [1, 2], [3, 4.5]]
    assert data.test_features.tolist() == [[8, 8], [7, 7]]
    assert [data.class_names[k] for k in data.test_labels] == ["3", "0"]
    assert noted(data, "no training rows: 'z'")
    assert noted(data, "Left out 1 test rows, whose labels are not among the classes")


@pytest.mark.parametrize(
    ("user", "changes", "message"),
    [
        (([[1, None]], [0]), {}, "user 'c', x[0, 1]: the value is missing"),
        (([[1, 2], [1, "2"]], [0, 0]), {}, "user 'c', x[1, 1]: '2' is not a number"),
        (([[1, 2], [1]], [0, 0]), {}, "user 'c', x[1]: has shape (1,) but x[0] has (2,)"),
        (([[1, 2, 3]], [0]), {}, "user 'c', x: its rows have shape (3,)"),
        ((["to be or not"], ["t"]), {}, "'to be or not' is not a number"),
        (([[1, 2]], [0, 1]), {}, "Give one label for each row"),
        (([[1, 2]], [0.5]), {}, "user 'c', y[0]: the label 0.5 is not a plain whole number"),
        (([[1, 2]], [None]), {}, "user 'c', y[0]: the value is missing"),
        (([[1, 2]], [0]), {"num_samples": [2, 1, 4]}, "gives user 'c' 4 rows but it has 1"),
        (([[1, 2]], [0]), {"users": ["a", "b"]}, "only one of users and user_data has 'c'"),
        (([[1, 2]], [0]), {"user_data": []}, "not in LEAF's layout"),
    ],
)
def test_a_faulty_leaf_file_is_refused(tmp_path, user, changes, message):
    assert message in refusal(write_leaf(tmp_path / "all.json", USERS | {"c": user}, **changes))


def test_a_user_given_twice_is_not_overwritten(tmp_path):
    text = write_leaf(tmp_path / "all.json", USERS).read_text().replace('"a": {', '"b": {')
    assert "the key 'b' appears twice" in refusal(write(tmp_path / "all.json", text))


@pytest.mark.parametrize("source", ["", "fed_emnist_train.h5"])
def test_a_tff_pair_is_read(tmp_path, source):
    x = scaled(pixels(4, 28, 28))
    train = {
        "f1": {"pixels": x[:2], "label": np.int32([[1], [0]])},
        "f0": {"pixels": x[2:3], "label": np.int32([2])},
    }
    write_tff(tmp_path / "fed_emnist_train.h5", train)
    write_tff(tmp_path / "fed_emnist_test.h5", {"f1": {"pixels": x[3:], "label": [1]}})
    data = load(tmp_path / source)
    np.testing.assert_array_equal(data.features, x[[2, 0, 1], None], strict=True)
    np.testing.assert_array_equal(data.test_features, x[3:, None], strict=True)
    assert (data.client_names, data.labels.tolist()) == (["f0", "f1"], [2, 1, 0])
    write_tff(tmp_path / "fed_emnist_digitsonly_train.h5", train)
    assert "several data sets" in refusal(tmp_path)
    assert_same(load(tmp_path / "fed_emnist_train.h5"), data)


def test_tff_colour_images_have_their_channels_first(tmp_path):
    x = pixels(2, 5, 6, 3)
    clients = {"0": {"image": x, "label": [0, 1], "coarse_label": [0, 0]}}
    data = load(write_tff(tmp_path / "cifar.h5", clients))
    np.testing.assert_array_equal(data.features, scaled(x).transpose(0, 3, 1, 2), strict=True)
    assert noted(data, "'coarse_label'")


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert 'pip install ".[hdf5]"' in refusal(write(tmp_path / "a.h5", b""))


@pytest.mark.parametrize("suffixes", [[""], [".gz"], ["", ".gz"]])
def test_an_idx_folder_is_read(tmp_path, suffixes):
    x = pixels(5, 4, 6)
    for suffix in suffixes:
        write_idx_pair(tmp_path / "raw", "train", x[:3], [1, 0, 1], suffix)
        write_idx_pair(tmp_path / "raw", "t10k", x[3:], [0, 1], suffix)
    data = load(tmp_path, clients=1, test_fraction=0.5, label_column="label")
    np.testing.assert_array_equal(data.features, scaled(x[:3, None]), strict=True)
    np.testing.assert_array_equal(data.test_features, scaled(x[3:, None]), strict=True)
    assert (data.labels.tolist(), data.test_labels.tolist()) == ([1, 0, 1], [0, 1])
    assert noted(data, "Ignored data.label_column")


def test_emnist_is_turned_upright_and_its_letters_counted_from_0(tmp_path):
    x = pixels(3, 4, 4)
    letters = write_idx_pair(tmp_path, "emnist-letters-train", x, [1, 3, 2], ".gz")
    write_idx_pair(tmp_path, "emnist-letters-test", x[:1], [3], ".gz")
    write_idx_pair(tmp_path, "emnist-digits-train", x, [0, 1, 0], ".gz")
    assert "several data sets" in refusal(tmp_path, clients=1)
    data = load(letters, clients=1)
    np.testing.assert_array_equal(data.features[:, 0], scaled(x).transpose(0, 2, 1))
    assert (data.class_names, data.labels.tolist()) == (["1", "2", "3"], [0, 2, 1])
    assert data.test_labels.tolist() == [2]


def test_parquet_shards_of_images_are_read(tmp_path):
    x = pixels(6, 5, 7)
    encoded, folder = [png(image) for image in x], tmp_path / "data"
    write_images(
        folder / "train-00000-of-00002.parquet", encoded[:3], ["w2", "w1", "w2"], [0, 1, 2]
    )
    assert "one of 2 shards but 1 are there" in refusal(tmp_path)
    write_images(folder / "train-00001-of-00002.parquet", encoded[3:5], ["w1", "w3"], [1, 0])
    write_images(folder / "test-00000-of-00001.parquet", encoded[5:], ["w1"], [2])
    write(tmp_path / "dataset_infos.json", "{}")
    data = load(tmp_path)
    np.testing.assert_array_equal(data.features, scaled(x[[1, 3, 0, 2, 4], None]), strict=True)
    np.testing.assert_array_equal(data.test_features, scaled(x[5:, None]), strict=True)
    assert (data.client_names, data.labels.tolist()) == (["w1", "w2", "w3"], [1, 1, 0, 2, 0])
    assert noted(data, "'hsf_id'")


def test_grey_images_among_colour_ones_get_three_channels(tmp_path):
    grey, colour = pixels(2, 3), pixels(2, 3, 3)
    encoded = [png(grey), png(colour), png(grey)]
    data = load(write_images(tmp_path / "a.parquet", encoded, ["w"] * 3, [0, 1, 0]))
    expected = np.array([[grey] * 3, colour.transpose(2, 0, 1), [grey] * 3])
    np.testing.assert_array_equal(data.features, scaled(expected))
    assert noted(data, "mode L to RGB")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (None, "bytes are missing"),
        (b"not a picture", "not an image"),
        (png(pixels(9, 9))[:60], "cannot be read as an image"),
        (png(pixels(3, 4)), "the image is 4×3 but the first is 9×9"),
        (png(pixels(9, 9).astype(np.uint16)), "not 8 bits a channel"),
    ],
    ids=["none", "text", "truncated", "size", "depth"],
)
def test_a_faulty_image_is_named(tmp_path, second, message):
    path = write_images(tmp_path / "a.parquet", [png(pixels(9, 9)), second], ["w", "w"], [0, 1])
    assert "a.parquet, row 2, column 'image'" in (reason := refusal(path))
    assert message in reason


def test_a_keras_archive_is_read(tmp_path):
    x = pixels(3, 4, 4)
    arrays = {"x_train": x[:2], "y_train": [[0, 1], [1, 0]], "x_test": x[2:], "y_test": [1.0]}
    np.savez_compressed(tmp_path / "mnist.npz", **arrays, mean=0.5)
    data = load(tmp_path / "mnist.npz", clients=1)
    np.testing.assert_array_equal(data.features, scaled(x[:2, None]), strict=True)
    assert (data.labels.tolist(), data.test_labels.tolist()) == ([1, 0], [1])
    assert noted(data, "arrays 'mean'")
    assert_same(load(arrays, clients=1), data)


@pytest.mark.parametrize(
    ("shape", "dtype", "read_as"),
    [
        ((2, 9), np.uint8, np.float64),
        ((2, 7, 3), np.float32, np.float32),
        ((2, 3, 4, 4), float, float),
    ],
)
def test_other_arrays_keep_their_shape_and_values(shape, dtype, read_as):
    x = pixels(*shape)
    data = load({"x": x.astype(dtype), "y": ["no", "yes"], "client": [b"006", b"7"]})
    np.testing.assert_array_equal(data.features, x.astype(read_as), strict=True)
    assert data.client_names == ["006", "7"]


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_is_refused_and_never_run(tmp_path):
    trap = _Trap(tmp_path / "sprung")
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=[0, 1], client=np.array([trap, trap]))
    assert "a.npz, client: holds pickled Python objects" in refusal(tmp_path / "a.npz")
    assert "cannot be read as an .npz" in refusal(write(tmp_path / "b.npz", pickle.dumps(trap)))
    assert not trap.path.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": [[0, 1], [np.nan, 2]]}, "given, x[1, 0]: the value is missing or not finite"),
        ({"x": [[0, 1], [2]]}, "given, x: not an array"),
        ({"x": np.ma.masked_equal(np.eye(2), 0)}, "has masked values"),
        ({"x": [["a"], ["b"]]}, "given, x: holds no numbers"),
        ({"y": [0, np.nan]}, "given, y[1]: the value is missing"),
        ({"y": [0, 1.5]}, "not regressions"),
        ({"y": [[1, 1], [0, 1]]}, "one label, or a one-hot vector"),
        ({"client": [1]}, "one id for each of the 2 rows"),
        ({"client": [1, np.nan]}, "given, client[1]: the value is missing"),
        ({"x_test": np.eye(2)}, "no array 'y_test'"),
        ({"x_train": np.eye(2)}, "holds both x and x_train"),
    ],
)
def test_faulty_arrays_are_refused(changes, message):
    assert message in refusal({"x": np.eye(2), "y": [0, 1], "client": [1, 2]} | changes)


@pytest.mark.parametrize(("fraction", "held"), [(0.2, 10), (0.999, 49)])
def test_holding_out_leaves_every_client_a_row_in_file_order(fraction, held):
    owners = np.maximum(np.arange(100) - 49, 0)[::-1]  # fifty of one row, and one of fifty
    arrays = {"x": np.arange(100), "y": np.arange(100) % 2, "client": owners}
    data = load(arrays, test_fraction=fraction)
    assert data.counts.tolist() == [50 - held] + [1] * 50
    assert sorted([*data.features[:, 0], *data.test_features[:, 0]]) == list(range(100))
    assert (np.diff(data.features[: 50 - held, 0]) > 0).all()
    assert (data.labels == data.features[:, 0] % 2).all()
    other = load(arrays, seed=1, test_fraction=fraction)
    assert other.test_features.tolist() != data.test_features.tolist()


def test_small_clients_hold_out_their_share_on_average_and_each_row_alike():
    arrays = {"x": np.arange(30_000) % 3, "y": np.arange(30_000) % 2}
    arrays["client"] = np.arange(30_000) // 3
    data = load(arrays, test_fraction=0.2, validation_fraction=0.25)
    for held in data.test_features, data.validation[0]:  # 2,000 ± 40 of each client's k-th rows
        assert np.bincount(held[:, 0].astype(int)) == pytest.approx([2000] * 3, abs=140)
    assert (len(data.counts), data.counts.min()) == (10_000, 1)


def test_a_dirichlet_split_of_62_classes_uses_each_row_once():
    arrays = {"x": np.arange(620), "y": np.arange(620) % 62}
    data = load(arrays, clients=128, partition="dirichlet", alpha=0.1)
    assert (len(data.counts), data.counts.min()) == (128, 1)
    assert sorted(data.features[:, 0]) == list(range(620))


@pytest.mark.parametrize(
    ("keys", "digest"),
    [
        ({"clients": 100}, "b922283261684a58"),
        ({"clients": 1000, "partition": "dirichlet", "alpha": 0.05}, "21ce86af2fca2631"),
    ],
)
def test_the_digits_are_split_as_in_stored_runs(keys, digest):
    """The digests are of version 0.1's splits. In the second, many clients start empty."""
    data = load_federation(Data(source=" Digits", **keys), seed=3)
    parts = data.features, data.labels, data.counts, data.test_features
    assert hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16] == digest
