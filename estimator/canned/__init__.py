"""Ready-made models. One base class joins feature columns, a linear tower, a deep tower or both, and a head."""

from estimator.canned.combined import DNNLinearCombinedClassifier, DNNLinearCombinedRegressor
from estimator.canned.dnn import DNNClassifier, DNNRegressor
from estimator.canned.ensemble import Ensemble
from estimator.canned.linear import LinearClassifier, LinearRegressor
from estimator.canned.model import MODELS
from estimator.canned.trees import BoostedTreesClassifier, BoostedTreesRegressor
