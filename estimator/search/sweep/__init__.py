"""`estimator sweep`: one config trained many times, with other values each time.

The sweep's own process owns the record and takes every decision. Each trial is a process that trains an ordinary
model_dir and reports back. A trial is written down before it starts and its result after it ends, so whatever a kill
cuts short is a trial without a result, which the next run continues as `estimator train` would.
"""
