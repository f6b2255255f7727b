"""The classes behind `estimator.feature_column`."""
