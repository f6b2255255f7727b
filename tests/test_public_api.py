"""Pins what programs may rely on. After adding to it, run `python -m tests.test_public_api` and review the diff."""

import argparse
import ast
import importlib
import inspect
import re
from pathlib import Path

import estimator.cli
import estimator.crashtest.__main__
from estimator import Context, Dataset
from estimator.backends.torch.graph import TorchGraph
from estimator.distribute import Distribution
from estimator.optimizers.base import BoundOptimizer, Chunk
from estimator.run.outcome import Outcome
from estimator.run_config import RuntimeSettings
from estimator.serving import Export
from estimator.training.replay.result import Replay

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public_api.txt")

NO_CONSTRUCTOR = (Context, Dataset)  # Public classes of which only the framework makes objects.

# Objects that callers are given, whose classes are private. Only these members of them are public.
HANDED_OUT = {
    "estimator.Estimator.outcome": (Outcome, "step steps_run reason diverged"),
    "estimator.Estimator.replay()": (Replay, " ".join([*Replay.__annotations__, "report"])),
    "estimator.RunConfig.tf_config": (RuntimeSettings, " ".join(RuntimeSettings.__annotations__)),
    "estimator.Step.distribution": (Distribution, "rank num_replicas is_chief mean"),
    "estimator.load_export()": (Export, "path global_step predict columns classes threshold training_data"),
    "estimator.backends.torch.TorchEstimator.graph": (TorchGraph, "place"),
    "estimator.optimizers.Optimizer.bind()": (BoundOptimizer, "apply state_dict load_state_dict"),
    "estimator.optimizers.Optimizer.update(chunk)": (Chunk, "weights gradient slots"),
}


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("estimator", "monitors")


def public_modules():
    """A module is public if it has an `__all__`."""
    for package in ("monitors", "estimator"):
        files = [file for file in (ROOT / package).rglob("*.py") if "\n__all__" in file.read_text("utf-8")]
        names = (".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in files)
        yield from map(importlib.import_module, sorted(names))


def signature_of(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for name, each in signature.parameters.items() if name != "self"]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def members_of(cls):
    """Returns the names that our code gives a class or its objects, and so not those that scikit-learn adds."""
    names = set()
    for owner in filter(is_ours, cls.__mro__):
        names |= {name for name in vars(owner) if not re.fullmatch(r"set_\w+_request", name)}
        names |= set(inspect.get_annotations(owner))
        stores = (node for node in ast.walk(ast.parse(inspect.getsource(owner))) if is_stored_attribute(node))
        names |= {node.attr for node in stores}
    return {name for name in names if not name.startswith("_") or name == "__call__"}


def is_stored_attribute(node):
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"


def describe_member(name, cls, member):
    value = getattr(cls, member, None)
    return f"{name}.{member}{signature_of(value) if inspect.isfunction(getattr(value, '__func__', value)) else ''}"


def describe_class(name, cls, public):
    """A member is listed once, under the first public class that has it. Constructor arguments are not repeated."""
    bases = [base for base in cls.__mro__[1:-1] if base in public or base.__module__ == "builtins"]
    maker = cls.__new__ if issubclass(cls, tuple) else cls.__init__
    is_made = cls not in NO_CONSTRUCTOR and (is_ours(maker) or issubclass(cls, tuple) or inspect.isfunction(maker))
    is_made &= not vars(cls).get("_is_protocol")
    constructor = signature_of(maker).replace("_cls, ", "") if is_made else ""
    yield f"{name}{constructor}" + (f" < {bases[0].__name__}" if bases else "")
    listed = set().union(*map(members_of, bases), inspect.signature(maker).parameters if is_made else ())
    for member in sorted(members_of(cls) - listed):
        yield describe_member(name, cls, member)


def describe_modules():
    exports = {
        f"{module.__name__}.{name}": getattr(module, name) for module in public_modules() for name in module.__all__
    }
    exports["estimator.SKCompat"] = estimator.SKCompat
    public, first_names = [value for value in exports.values() if inspect.isclass(value)], {}
    for name, value in exports.items():
        if (first := first_names.setdefault(id(value), name)) != name:
            yield f"{name} = {first}"
        elif name.startswith("estimator.feature_column."):  # What these return is opaque.
            yield name + signature_of(value)
        elif inspect.isclass(value):
            yield from describe_class(name, value, public)
        else:
            yield name + (signature_of(value) if inspect.isfunction(value) else "")


def describe_objects():
    for name, (cls, members) in HANDED_OUT.items():
        for member in sorted(members_of(cls) & set(members.split())):
            yield describe_member(name, cls, member)


def describe_commands():
    commands = {f"estimator {name}": module for name, module in estimator.cli._COMMANDS.items()}
    for name, module in (commands | {"python -m estimator.crashtest": estimator.crashtest.__main__}).items():
        module.add_arguments(parser := argparse.ArgumentParser(prog=name, add_help=False))
        yield " ".join(parser.format_usage().split()[1:])


def surface():
    return [*describe_modules(), *describe_objects(), *describe_commands()]


def test_the_public_names_signatures_and_flags_are_the_pinned_ones():
    assert sorted(surface()) == sorted(PINNED.read_text("utf-8").splitlines())


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
