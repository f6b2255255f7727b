class SettingError(ValueError):
    """A monitor's settings are wrong, or do not fit the run. The command line shows it without a traceback."""
