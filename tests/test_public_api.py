"""Pins what the API reference documents. After adding to it, run `python -m tests.test_public_api` and review the diff.

A member is documented if its class's entry in docs/api lists it under `members`, or if that class's docstring has it
under "Attributes". Any other may come and go.
"""

import argparse
import ast
import collections
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import yaml

import estimator.cli
import estimator.crashtest.__main__
from estimator import Context, Dataset

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public_api.txt")

NO_CONSTRUCTOR = (Context, Dataset)  # Public classes of which only the framework makes objects.

# Objects that callers are given, whose classes are private: each heading in docs/api, and how a program reaches it.
HANDED_OUT = {
    "Estimator.outcome": "estimator.Estimator.outcome",
    "Estimator.replay()": "estimator.Estimator.replay()",
    "RunConfig.tf_config": "estimator.RunConfig.tf_config",
    "Step.distribution": "estimator.Step.distribution",
    "load_export()": "estimator.load_export()",
    "TorchEstimator.graph.place": "estimator.backends.torch.TorchEstimator.graph.place",
    "Optimizer.bind()": "estimator.optimizers.Optimizer.bind()",
    "Optimizer.update(chunk)": "estimator.optimizers.Optimizer.update(chunk)",
}


def reference_entries():
    """Yields each object in docs/api, with the options that it is shown with."""
    for page in sorted((ROOT / "docs/api").glob("*.md")):
        for name, options in re.findall(r"^::: (.+)\n((?:    .+\n)*)", page.read_text("utf-8"), re.MULTILINE):
            yield pkgutil.resolve_name(name), yaml.safe_load(textwrap.dedent(options))["options"] if options else {}


def attributes_in_docstring(cls):
    section = inspect.cleandoc(cls.__doc__ or "").partition("\nAttributes:\n")[2].partition("\n\n")[0]
    return [name for names in re.findall(r"^    (\w[\w, ]*):", section, re.MULTILINE) for name in names.split(", ")]


@functools.cache
def documented_members():
    """By the class that defines them, so that a method shown for one classifier counts for all that share it."""
    members = collections.defaultdict(set)
    for cls, options in reference_entries():
        if inspect.isclass(cls):
            for name in [*options.get("members", ()), *attributes_in_docstring(cls)]:
                members[next((owner for owner in cls.__mro__ if name in vars(owner)), cls)].add(name)
    return members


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
    """Returns the documented names that a class or its objects really have."""
    names = set()
    for owner in filter(is_ours, cls.__mro__):
        names |= {*vars(owner), *inspect.get_annotations(owner)}
        names |= {node.attr for node in ast.walk(ast.parse(inspect.getsource(owner))) if is_stored_attribute(node)}
    return names & {name for owner in cls.__mro__ for name in documented_members()[owner]}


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
    for value, options in reference_entries():
        if "heading" not in options:
            continue
        name = HANDED_OUT[options["heading"]]
        if inspect.isclass(value):
            yield from (describe_member(name, value, member) for member in sorted(members_of(value)))
        else:
            yield name + signature_of(value)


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
