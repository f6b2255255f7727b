"""The classes behind `estimator.feature_column`."""

from estimator.tabular.columns import categorical  # Its kinds must be known to whoever reads a stored column.
