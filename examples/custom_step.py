"""A Step of your own: mini-batch k-means, which has no gradient and no optimizer, yet resumes exactly."""

import numpy as np

from estimator import Estimator, Objective, RunConfig, StandardInputStep


def nearest(centres, points):
    distances = ((points[:, None] - centres) ** 2).sum(axis=2)
    return distances.argmin(axis=1), distances.min(axis=1)


class MoveCentres(StandardInputStep):
    """Moves each centre to the mean of all the points that it has ever been nearest to."""

    def __init__(self, dataset_fn, distribution):
        super().__init__(dataset_fn, distribution)
        self.counts = np.zeros(len(self.graph.variables["centres"]))

    def __call__(self, requests=()):
        features, _ = self.next_batch()
        centres, points = self.graph.variables["centres"], features["x"]
        clusters, distances = nearest(centres, points)
        np.add.at(self.counts, clusters, 1)
        np.add.at(centres, clusters, (points - centres[clusters]) / self.counts[clusters, None])
        return {"loss": distances.mean()}


class KMeans(Estimator):
    def build(self, features, context):
        return {"centres": context.rng.choice(features["x"], self.params["clusters"], replace=False)}

    def forward(self, variables, features, context):
        return dict(zip(["cluster", "distance"], nearest(variables["centres"], features["x"]), strict=True))

    def objective(self, variables, features, labels, context):
        return Objective(self.forward(variables, features, context)["distance"].mean())

    def make_step(self, dataset_fn, distribution):
        return MoveCentres(dataset_fn, distribution)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    points = rng.choice([[-4.0, 0.0], [4.0, 0.0], [0.0, 6.0]], 3000) + rng.normal(size=(3000, 2))
    model = KMeans("runs/kmeans", RunConfig(tf_random_seed=1), params={"clusters": 3})
    model.fit(points, batch_size=100, num_epochs=5)
    print(model.get_variable_value("centres").round(1), model.evaluate(points))
