"""A premade network over tf.data."""

import tensorflow as tf
from common import MEASURES, SPECIES, penguins, show


def train_input_fn(features, labels, batch_size):
    return tf.data.Dataset.from_tensor_slices((dict(features), labels)).shuffle(1000).repeat().batch(batch_size)


def eval_input_fn(features, labels, batch_size):
    inputs = dict(features) if labels is None else (dict(features), labels)
    return tf.data.Dataset.from_tensor_slices(inputs).batch(batch_size).make_one_shot_iterator().get_next()


def main(argv):
    train, test = penguins()
    train_y, test_y = train["species"].map(SPECIES.index), test["species"].map(SPECIES.index)
    classifier = tf.estimator.DNNClassifier(
        feature_columns=[tf.feature_column.numeric_column(key=key) for key in MEASURES],
        hidden_units=[10, 10],
        n_classes=3,
        config=tf.estimator.RunConfig(tf_random_seed=1),
    )
    classifier.train(input_fn=lambda: train_input_fn(train[MEASURES], train_y, 32), steps=300)
    show("evaluation", classifier.evaluate(input_fn=lambda: eval_input_fn(test[MEASURES], test_y, 32)))
    unlabelled = {key: test[key].tolist()[:3] for key in MEASURES}
    show("prediction", next(classifier.predict(input_fn=lambda: eval_input_fn(unlabelled, None, 32))))
    show("kernel", classifier.get_variable_value("dnn/hiddenlayer_0/kernel"))


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.INFO)
    tf.app.run(main)
