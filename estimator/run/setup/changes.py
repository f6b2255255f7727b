"""One difference between two setups. It is data, and is put into words only when it is printed."""

import dataclasses
import enum

# The owners of settings. Every other owner is a monitor, by its state key.
MODEL = "model"
INPUT = "input"
FIT = "fit"
RUN_CONFIG = "run_config"
# The owners of the other changes.
MODEL_CODE = "model code"
INPUT_CODE = "input code"
SCORE_CODE = "score code"  # The metrics and the validation input's functions, which only a sweep records.
DATA = "data"
ENVIRONMENT = "environment"
NOTE = "note"  # Text that an older release recorded. The key is its kind.

TYPE = "(type)"  # The key of the model's class, which no argument can have.
SEED = "tf_random_seed"
WARM_START = "warm_start_from"
UNSET = "(not set)"

DETERMINISTIC = f"{RUN_CONFIG}.deterministic"  # Its key among a run's defaults.
KERNELS = "kernels."  # How those keys of the environment begin that are about the device and its flags.

_TITLES = {MODEL: "the model", INPUT: "the input", RUN_CONFIG: "RunConfig"}


class Effect(enum.Enum):
    """What a change does to a run."""

    WEIGHTS = "weights"  # It decides what is learned.
    BITS = "bits"  # The same is learned, but sums may round in another way.
    COURSE = "course"  # It acts on later steps, and leaves the earlier ones valid, as a monitor's setting does.
    NONE = "none"  # It changes no step, as when it only moves the end of the run.


@dataclasses.dataclass(frozen=True)
class Change:
    """`key` is a dotted path within `owner`, or empty for a monitor that was added or removed."""

    owner: str
    key: str
    old: str
    new: str
    effect: Effect = dataclasses.field(default=Effect.COURSE, compare=False)

    @property
    def kind(self) -> str:
        """One of seed, data, setting, code, versions, kernels, threads and workers."""
        if self.owner == NOTE:
            return self.key
        if self.owner == ENVIRONMENT and self.key.startswith(KERNELS):
            return "kernels"
        if self.owner == ENVIRONMENT:
            return self.key if self.key in ("threads", "workers") else "versions"
        if self.owner == RUN_CONFIG:
            return {SEED: "seed", "virtual_workers": "workers"}.get(self.key, "setting")
        if self.owner in (MODEL_CODE, INPUT_CODE, SCORE_CODE):
            return "code"
        return "data" if self.owner == DATA else "setting"

    def __str__(self) -> str:
        if self.owner == NOTE:
            return self.new
        if self.key == "skip_steps":
            return f"Step {self.new} is in skip_steps"
        if not self.key:
            return f"The monitor {self.owner} was {'added' if self.old == UNSET else 'removed'}"
        values = f": {self.old} -> {self.new}"
        if self.owner == DATA:
            return f"The training data changed{values}"
        if self.kind == "kernels":
            return f"The kernels changed, with {self.key.removeprefix(KERNELS)}{values}"
        if self.owner == ENVIRONMENT:
            what = "version" if self.kind == "versions" else "number"
            return f"The {what} of {self.key} changed{values}"
        if self.kind == "code":
            name = self.key.removeprefix("value ")
            is_number = name != self.key and "#" not in values  # Of all else, only a digest is recorded.
            return f"The {self.owner.split()[0]}'s code changed in {name}{values if is_number else ''}"
        return f"Changed in {_TITLES.get(self.owner, self.owner)}: {self.key.strip('()')}{values}"
