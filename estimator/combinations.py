"""The options that cannot go together, in one table."""

from collections.abc import Collection

from estimator.errors import ConfigError

# Those that are not the name of an argument.
SERVERS = "ps tasks"
WORKERS = "several workers"
EVALUATOR = "an evaluator task"
REPLAY = "a replay"
OWN_MODEL = "a model of your own"
OWN_STEP = "a Step of your own"
MANUAL_UPDATE = "an update written by hand"
MODEL_FN = "a TensorFlow model"
TREES = "boosted trees"
ENSEMBLE = "an Ensemble"

_NO_WEIGHTS = "trees have no weights to train"
_ALONE = "it trains in one process"
_NO_STEPS = "it has no steps of its own. max_steps limits each of its runs"

# The second of each pair is the one to give up.
_REFUSED = {
    ("fsdp", "virtual_workers"): "FSDP adds gradients up in an order that depends on the workers",
    ("fsdp", "evaluation_master"): "no worker has the whole model to hand to the evaluator",
    ("fsdp", "save_frozen=False"): "no worker has a whole parameter to take the checksum of",
    ("virtual_workers", SERVERS): "servers add gradients up in an order that depends on the workers",
    ("ema_decay", SERVERS): "no worker has the tables to average",
    (OWN_MODEL, SERVERS): "they hold only the tables of the canned models, whose methods must not be overridden",
    (OWN_STEP, "ema_decay"): "the average cannot follow its updates. The Step can keep one itself",
    (
        OWN_STEP,
        "virtual_workers",
    ): "it reads its own batches, so its work cannot be divided. `transform` can change them",
    (MANUAL_UPDATE, "accumulate_steps"): "it steps its own optimizers. To add gradients up, step them less often",
    (MANUAL_UPDATE, "compile"): "torch compiles no backward() or step(). In `build`, call compile() on each network",
    (MANUAL_UPDATE, "fsdp"): "the module is gathered for one forward and one backward pass a step",
    (MANUAL_UPDATE, "virtual_workers"): "they take turns, and the first would change the weights for the others",
    (REPLAY, SERVERS): "it runs on workers alone",
    (REPLAY, EVALUATOR): "it runs on workers alone",
    (MODEL_FN, WORKERS): _ALONE,
    (MODEL_FN, SERVERS): _ALONE,
    (MODEL_FN, EVALUATOR): _ALONE,
    (MODEL_FN, REPLAY): "its batches never leave the graph",
    (TREES, WORKERS): "they train in one process, and use its cores by themselves",
    (TREES, SERVERS): "they train in one process, and use its cores by themselves",
    (TREES, "virtual_workers"): "they train in one process, and use its cores by themselves",
    (TREES, "optimizer"): _NO_WEIGHTS,
    (TREES, "gradient_clip_norm"): _NO_WEIGHTS,
    (TREES, "accumulate_steps"): _NO_WEIGHTS,
    (TREES, "warm_start_from"): _NO_WEIGHTS,
    (TREES, REPLAY): "a boosting round has no batch and no gradients of variables to show",
    (ENSEMBLE, WORKERS): _ALONE,
    (ENSEMBLE, SERVERS): _ALONE,
    (ENSEMBLE, EVALUATOR): _ALONE,
    (ENSEMBLE, "steps"): _NO_STEPS,
    (ENSEMBLE, "skip_steps"): _NO_STEPS,
    (ENSEMBLE, REPLAY): "it has no steps of its own. A member that is trained alone can be replayed",
}
_CURES = {
    SERVERS: "Take 'ps' out of TF_CONFIG.",
    WORKERS: "Leave out --workers, torchrun or TF_CONFIG.",
    EVALUATOR: "Take the evaluator out of TF_CONFIG.",
    REPLAY: "",
}


def check(options: Collection[str]) -> None:
    """Raises ConfigError for the first pair of these that cannot go together."""
    for (one, other), reason in _REFUSED.items():
        if one in options and other in options:
            cure = _CURES.get(other, f"Remove {other}.")
            subject = one.capitalize()[0] + one[1:] if " " in one else one
            raise ConfigError(f"{subject} cannot go with {other}: {reason}. {cure}".rstrip(), argument=other)
