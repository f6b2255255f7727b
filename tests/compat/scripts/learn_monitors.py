"""tf.contrib.learn over arrays, with a ValidationMonitor."""

import numpy as np
import tensorflow as tf
from common import MEASURES, SPECIES, penguins, show

learn = tf.contrib.learn
train, test = penguins()
x, test_x = (frame[MEASURES].values.astype(np.float32) for frame in (train, test))
y, test_y = (np.array([SPECIES.index(name) for name in frame["species"]]) for frame in (train, test))

metrics = {
    "precision": learn.MetricSpec(tf.contrib.metrics.streaming_precision, prediction_key=learn.PredictionKey.CLASSES),
    "recall": learn.MetricSpec(metric_fn=tf.contrib.metrics.streaming_recall, prediction_key="classes"),
}
monitor = learn.monitors.ValidationMonitor(test_x, test_y, every_n_steps=50, metrics=metrics, early_stopping_rounds=500)
classifier = learn.DNNClassifier(
    feature_columns=[tf.contrib.layers.real_valued_column("", dimension=4)],
    hidden_units=[10, 20, 10],
    n_classes=3,
    model_dir="model",
    config=learn.RunConfig(save_checkpoints_steps=50, tf_random_seed=1),
)
classifier.fit(x=x, y=y, steps=300, monitors=[monitor])
show("evaluation", classifier.evaluate(x=test_x, y=test_y, metrics=metrics))
show("class", next(classifier.predict(test_x[:2], as_iterable=True)))
show("probabilities", classifier.predict_proba(test_x[:2], as_iterable=False))
show("monitor", {"validated": monitor.best_step > 0, "stopped": monitor.early_stopped})
