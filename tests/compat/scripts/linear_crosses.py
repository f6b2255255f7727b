"""A linear model with crosses over a DataFrame. Nothing in it is random."""

import tensorflow as tf
from common import census, show

fc = tf.feature_column
train, test = census()

age = fc.numeric_column("age", dtype=tf.int64)
age_buckets = fc.bucketized_column(age, boundaries=[18, 25, 30, 35, 40, 45, 50, 55, 60, 65])
education = fc.categorical_column_with_vocabulary_list("education", train["education"].unique())
columns = [
    fc.numeric_column("age", normalizer_fn=lambda x: (tf.cast(x, tf.float32) - 38.0) / 13.0),
    fc.numeric_column("capital_gain", normalizer_fn=lambda x: tf.log1p(tf.to_float(x)) / 10),
    age_buckets,
    education,
    fc.categorical_column_with_hash_bucket("relationship", hash_bucket_size=100),
    fc.crossed_column(["education", "occupation"], hash_bucket_size=1000),
    fc.crossed_column([age_buckets, education, "gender"], hash_bucket_size=1000),
]


def make_input_fn(frame, num_epochs):
    labels = (frame["income"] == ">50K").astype(int)
    return tf.compat.v1.estimator.inputs.pandas_input_fn(frame, labels, 64, num_epochs=num_epochs, shuffle=False)


optimizer = tf.train.FtrlOptimizer(learning_rate=0.1, l1_regularization_strength=0.5, l2_regularization_strength=1.0)
model = tf.estimator.LinearClassifier(columns, optimizer=optimizer)
for epoch in range(2):
    model.train(make_input_fn(train, num_epochs=2))
    show(f"evaluation {epoch}", model.evaluate(make_input_fn(test, num_epochs=1)))
show("prediction", list(model.predict(make_input_fn(test, 1)))[7])
show("batch", next(model.predict(make_input_fn(test[:4], 1), ["class_ids", "logistic"], yield_single_examples=False)))
show("bias", model.get_variable_value("linear/linear_model/bias_weights"))
