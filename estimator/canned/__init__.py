"""Ready-made models. One base class joins feature columns, a linear part or a network or both, and a head."""

from estimator.canned.combined import DNNLinearCombinedClassifier, DNNLinearCombinedRegressor
from estimator.canned.dnn import DNNClassifier, DNNRegressor
from estimator.canned.linear import LinearClassifier, LinearRegressor

MODELS = {
    model.__name__: model
    for model in (
        DNNClassifier,
        DNNLinearCombinedClassifier,
        DNNLinearCombinedRegressor,
        DNNRegressor,
        LinearClassifier,
        LinearRegressor,
    )
}
