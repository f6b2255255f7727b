"""Writes YAML that our own reader takes back as it was meant."""

import yaml

from estimator.config.annotations import NUMBER


class Dumper(yaml.SafeDumper):
    """Also quotes text such as `12e3`, which PyYAML does not take for a number but our reader would."""


Dumper.add_implicit_resolver("tag:yaml.org,2002:float", NUMBER, list("-+.0123456789"))
