"""Many runs as one job: an Ensemble, or a sweep."""
