"""Estimators that train the models of other libraries as they are. Each needs the extra of its name."""
