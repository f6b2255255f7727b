"""Wide and deep over CSV files, with train_and_evaluate and exporters."""

import tensorflow as tf
from common import CENSUS, census, show

fc = tf.feature_column
train, test = census()
train.to_csv("train.csv", index=False)
test.to_csv("test.csv", index=False)
DEFAULTS = [[0] if train[name].dtype.kind == "i" else [""] for name in CENSUS]


def parse_csv(line):
    features = dict(zip(CENSUS, tf.decode_csv(line, record_defaults=DEFAULTS)))
    return features, features.pop("income")


def input_fn(path, mode):
    dataset = tf.data.TextLineDataset(path).skip(1)
    if mode == tf.estimator.ModeKeys.TRAIN:
        dataset = dataset.shuffle(buffer_size=2000).repeat()
    return dataset.map(parse_csv, num_parallel_calls=2).batch(50).prefetch(1)


relationship = fc.categorical_column_with_vocabulary_list("relationship", sorted(set(train["relationship"])))
occupation = fc.categorical_column_with_hash_bucket("occupation", hash_bucket_size=100)
age_buckets = fc.bucketized_column(fc.numeric_column("age"), [25, 35, 45, 55, 65])
wide = [relationship, age_buckets, fc.crossed_column(["education", "occupation"], 500)]
deep = [fc.numeric_column("education_num"), fc.indicator_column(relationship), fc.embedding_column(occupation, 4)]

model = tf.estimator.DNNLinearCombinedClassifier(
    linear_feature_columns=wide,
    dnn_feature_columns=deep,
    dnn_hidden_units=[16, 8],
    dnn_optimizer=lambda: tf.train.AdamOptimizer(
        tf.train.exponential_decay(0.01, tf.train.get_global_step(), 200, 0.5)
    ),
    label_vocabulary=["<=50K", ">50K"],
    config=tf.estimator.RunConfig(model_dir="model", save_checkpoints_steps=100, tf_random_seed=1),
)
receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(fc.make_parse_example_spec(wide + deep))
exporters = [
    tf.estimator.BestExporter(serving_input_receiver_fn=receiver),
    tf.estimator.FinalExporter("final", receiver),
    tf.estimator.LatestExporter("latest", receiver, exports_to_keep=2),
]
stop = tf.estimator.experimental.stop_if_no_decrease_hook(model, "loss", 1000, run_every_secs=None, run_every_steps=100)
metrics, exports = tf.estimator.train_and_evaluate(
    model,
    tf.estimator.TrainSpec(lambda mode: input_fn("train.csv", mode), max_steps=300, hooks=[stop]),
    tf.estimator.EvalSpec(lambda mode: input_fn("test.csv", mode), steps=None, exporters=exporters, throttle_secs=0),
)
show("evaluation", metrics)
show("prediction", next(model.predict(lambda mode: input_fn("test.csv", mode))))
show("exports", [len(tf.gfile.Glob(f"model/export/{name}/*")) for name in ("final", "latest")])
show("is bytes", isinstance(exports[1], bytes))
