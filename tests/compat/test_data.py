import numpy as np
import pytest

import estimator.compat as tf

Dataset = tf.data.Dataset


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (Dataset.range(3).repeat(2).batch(4), [[0, 1, 2, 0], [1, 2]]),
        (Dataset.range(3).batch(2, drop_remainder=True).repeat(2), [[0, 1], [0, 1]]),
        (Dataset.range(9).skip(1).shard(2, 1).filter(lambda x: tf.not_equal(x, 4)).take(2), [2, 6]),
        (Dataset.range(4).shuffle(1).map(lambda x: x * 2).cache().prefetch(1), [0, 2, 4, 6]),
        (Dataset.range(3).interleave(lambda x: Dataset.from_tensors(x).repeat(3), 2, 2), [0, 0, 1, 1, 0, 1, 2, 2, 2]),
        (Dataset.zip((Dataset.range(2), Dataset.range(5, 9))).map(tf.add).concatenate(Dataset.range(1)), [5, 7, 0]),
        (Dataset.from_generator(lambda: [[1], [2, 3]], tf.int32).padded_batch(2, [None]), [[[1, 0], [2, 3]]]),
        (Dataset.range(4).batch(3).apply(tf.data.experimental.unbatch()), [0, 1, 2, 3]),
    ],
)
def test_a_chain_of_methods_gives_tensorflows_elements(dataset, expected):
    assert [np.asarray(each).tolist() for each in dataset] == expected


def test_a_shuffle_keeps_to_its_buffer_and_changes_with_the_epoch_unless_told_not_to():
    def epochs(**options):
        return [each.numpy().tolist() for each in Dataset.range(50).shuffle(5, **options).repeat(2).batch(50)]

    first, second = epochs()

    assert first != second and sorted(first) == sorted(second) == list(range(50))
    assert max(value - place for place, value in enumerate(first)) < 5
    assert len(set(map(tuple, epochs(seed=1, reshuffle_each_iteration=False)))) == 1


def test_a_map_that_changes_its_argument_leaves_the_data_as_it_was():
    def halve(features):
        features["a"] /= 2
        return features.pop("a")

    dataset = Dataset.from_tensor_slices({"a": np.full((1, 2), 8.0)}).map(lambda each: each).map(halve).repeat(2)

    assert [each.tolist() for each in dataset] == [[4, 4], [4, 4]]


def test_csv_files_are_read_with_inferred_types_and_defaults(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(b'\xef\xbb\xbfn,x,name\r\n1,0.5,"a,b"\r\n2,,\r\n')

    ((features, labels),) = tf.data.experimental.make_csv_dataset(
        str(path), 2, label_name="n", num_epochs=1, shuffle=False
    )

    assert (labels.dtype, labels.tolist()) == (np.int32, [1, 2])
    assert {name: each.tolist() for name, each in features.items()} == {"x": [0.5, 0], "name": [b"a,b", b""]}
    with pytest.raises(ValueError, match=r"Field 0 .* Skip any header"):
        list(tf.data.TextLineDataset(path).map(lambda line: tf.decode_csv(line, [[0], [0.0], [""]])))


def test_compressed_examples_are_read_in_batches(tmp_path):
    with tf.io.TFRecordWriter(path := str(tmp_path / "rows.gz"), tf.io.TFRecordOptions("GZIP")) as writer:
        for ids in ([1, 2], [3]):
            example = tf.train.Example()
            example.features.feature["ids"].int64_list.value.extend(ids)
            writer.write(example.SerializeToString())
    spec = {"ids": tf.VarLenFeature(tf.int64), "y": tf.FixedLenFeature([], tf.float32, 0.5)}

    ((features, labels),) = tf.data.experimental.make_batched_features_dataset(
        path, 2, spec, label_key="y", reader_args=["GZIP"], num_epochs=1, shuffle=False
    )

    assert (tf.sparse.to_dense(features["ids"]).tolist(), labels.tolist()) == ([[1, 2], [3, 0]], [0.5, 0.5])
