"""Which parameters training has frozen or unfrozen. That is saved, as the code that did it may not run again."""

from collections.abc import Mapping

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

# Each parameter's `requires_grad` at its last save. In a module that outlives a `fit`, a difference is the user's edit.
_last_saved = WeakIdKeyDictionary()


class Trainable:
    """Follows `requires_grad`. Only changes are saved, so an edit to what `build` freezes takes effect."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters = dict(module.named_parameters())
        self._as_built = {name: each.requires_grad for name, each in self._parameters.items()}

    def changes(self) -> dict[str, bool]:
        changed = {name: each for name, each in self._parameters.items() if each.requires_grad != self._as_built[name]}
        _last_saved.update({each: each.requires_grad for each in changed.values()})
        return {name: each.requires_grad for name, each in changed.items()}

    def restore(self, changes: Mapping[str, bool]) -> None:
        for name in changes.keys() & self._parameters.keys():
            parameter = self._parameters[name]
            if _last_saved.get(parameter, parameter.requires_grad) == parameter.requires_grad:
                parameter.requires_grad_(changes[name])
                self._as_built[name] = not changes[name]
