"""Ready-made models. Each is an input layer, a network and a head, put together by one base class."""

from estimator.canned.dnn import DNNClassifier, DNNRegressor

__all__ = ["DNNClassifier", "DNNRegressor"]
