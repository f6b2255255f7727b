"""Pins what programs may rely on. After adding to it, run `python -m tests.test_public_api` and review the diff."""

import argparse
import importlib
import inspect
import re
from pathlib import Path

import estimator.cli

PINNED = Path(__file__).with_name("public_api.txt")
SUBMODULES = ["backends.jax", "backends.torch", "crashtest", "data", "distribute", "errors", "feature_column"]
SUBMODULES += ["metrics", "optimizers", "schedules", "sklearn"]
MODULES = ["monitors", "estimator", *(f"estimator.{name}" for name in SUBMODULES)]


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("estimator", "monitors")


def signature_of(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for name, each in signature.parameters.items() if name != "self"]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def describe_class(name, cls, public):
    """A member is listed once, under the first public class that has it. Constructor arguments are not repeated."""
    bases = [base for base in cls.__mro__[1:-1] if base in public or base.__module__ == "builtins"]
    constructor = signature_of(cls.__init__) if is_ours(cls.__init__) or hasattr(cls, "__dataclass_fields__") else ""
    yield f"{name}{constructor}" + (f" < {bases[0].__name__}" if bases else "")
    members = {member for owner in cls.__mro__ if is_ours(owner) for member in vars(owner)}
    members -= {member for base in bases for member in dir(base)} | set(getattr(cls, "__dataclass_fields__", ()))
    for member in sorted(members):
        value = getattr(cls, member, None)
        function = getattr(value, "__func__", value)
        if not member.startswith("_") or member == "__call__":
            yield f"{name}.{member}{signature_of(value) if inspect.isfunction(function) else ''}"


def describe_modules():
    modules = map(importlib.import_module, MODULES)
    exports = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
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


def describe_commands():
    for name, module in estimator.cli._COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(prog=f"estimator {name}", add_help=False))
        yield " ".join(parser.format_usage().split()[1:])


def surface():
    return [*describe_modules(), *describe_commands()]


def test_the_public_names_signatures_and_flags_are_the_pinned_ones():
    assert surface() == PINNED.read_text("utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
