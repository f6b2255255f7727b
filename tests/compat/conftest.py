"""These tests run in the venv that has TensorFlow. `make test` makes it."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("tensorflow") else ["*"]
