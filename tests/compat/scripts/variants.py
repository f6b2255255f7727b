"""Short linear runs with nothing random in them, one for each optimizer, loss reduction and kind of column."""

import numpy as np
import tensorflow as tf
from common import MEASURES, penguins, show

fc, layers, learn = tf.feature_column, tf.contrib.layers, tf.contrib.learn
frame = penguins()[0][:100]
x = {name: np.array(frame[name].tolist()) for name in ("island", "sex", "year", *MEASURES)}
x["weight"] = np.arange(100, dtype=np.float32) % 3
pair = np.stack([x["body_mass_g"], x["flipper_length_mm"]], axis=1)
input_fn = tf.estimator.inputs.numpy_input_fn(x, pair, batch_size=8, shuffle=False)
columns = [fc.numeric_column("bill_length_mm"), fc.categorical_column_with_hash_bucket("island", 7)]


def step():
    return tf.train.get_global_step()


for name, options in {
    **{name: {"optimizer": name, "loss_reduction": tf.losses.Reduction.MEAN} for name in ("Adagrad", "Adam", "SGD")},
    "RMSProp": {"optimizer": "RMSProp", "loss_reduction": tf.losses.Reduction.SUM_OVER_BATCH_SIZE},
    "Ftrl": {"loss_reduction": tf.losses.Reduction.SUM_BY_NONZERO_WEIGHTS},
    "centered": {"optimizer": tf.train.RMSPropOptimizer(0.01, momentum=0.5, centered=True)},
    "epsilon": {"optimizer": tf.train.AdamOptimizer(0.1, epsilon=0.5)},
    "Adadelta": {"optimizer": tf.train.AdadeltaOptimizer(10.0, epsilon=1e-4)},
    "Nesterov": {"optimizer": tf.train.MomentumOptimizer(0.005, 0.9, use_nesterov=True)},
    "ProximalAdagrad": {"optimizer": tf.train.ProximalAdagradOptimizer(0.1, 0.1, 0.5, 0.5)},
    "ProximalSGD": {"optimizer": tf.train.ProximalGradientDescentOptimizer(0.01, 0.5, 0.5)},
    "clipped": {"optimizer": tf.contrib.estimator.clip_gradients_by_norm(tf.train.GradientDescentOptimizer(0.05), 1.0)},
    "piecewise": {
        "optimizer": lambda: tf.train.AdagradOptimizer(tf.train.piecewise_constant(step(), [3], [0.1, 0.01]))
    },
    "polynomial": {
        "optimizer": lambda: tf.train.AdagradOptimizer(tf.train.polynomial_decay(0.1, step(), 4, cycle=True))
    },
}.items():
    model = tf.estimator.LinearRegressor(columns, label_dimension=2, weight_column="weight", **options)
    show(name, model.train(input_fn).evaluate(input_fn))


def constant_input_fn():
    features = {name: tf.constant(x[name].reshape(-1, 1)) for name in ("bill_depth_mm", "year")}
    features["island"] = tf.SparseTensor([[row, 0] for row in range(100)], x["island"], [100, 1])
    return features, tf.constant((x["sex"] == "male").astype(int))


depth = layers.real_valued_column("bill_depth_mm")
buckets = layers.bucketized_column(depth, [-1, 0, 1])
island = layers.sparse_column_with_keys("island", ["Biscoe", "Dream", "Torgersen"], combiner="sqrtn")
year = layers.sparse_column_with_integerized_feature("year", 4)
model = learn.LinearClassifier([depth, buckets, island, year, layers.crossed_column([island, buckets], 7)])
show("contrib", model.fit(input_fn=constant_input_fn, steps=20).evaluate(input_fn=constant_input_fn, steps=1))
model = learn.LinearRegressor([layers.real_valued_column("bill_length_mm")], None, "weight", label_dimension=2)
show("contrib regressor", model.fit(input_fn=input_fn).evaluate(input_fn=input_fn))
show("contrib scores", next(model.predict_scores(input_fn=input_fn)))
