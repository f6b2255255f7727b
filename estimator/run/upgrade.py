"""Upgrades what version 0.1 stored, as it is read. The rest of the code knows only today's format.

Format 1 recorded a few settings, in a spelling of their own. Later runs of 0.1 also have a full `setup`, and are in
format 2 if they used a feature that needed it. Both held secrets in the clear. Nothing here touches a file.
"""

import re
from typing import Any, Literal

from estimator.redaction import has_secret, redact

FORMAT = 3

Json = dict[str, Any]

_OWNERS = {"the model": "model", "the input": "input", "RunConfig": "run_config"}
_ENDINGS = {
    "failed: ": "failed",
    "diverged: ": "diverged",
    "reached step ": "last_step",
    "the input is used up": "end_of_input",
}
_SAME_PROGRESS = (
    *("feature_types", "epoch", "passes", "first_epoch", "earlier_epochs", "epoch_hooks"),
    *("validation", "stopped_by", "seconds", "milestone_seconds"),
)
_DEFAULTS = {
    "scheduler_interval": "step",
    "ema_decay": None,
    "fsdp": False,
    "run_config.deterministic": False,
    "monitors.minimize": True,
    "module.keep_eval_mode": False,
    "module.unwrap": False,
    "split.keep_copies": False,
    "folds.final_runs": False,
    "folds.borrow_steps": False,
    "folds.economize": False,
    "min_child_samples": 10,
    "trees.limits": {"min_child_samples": 10},
    "counts_tokens": False,
    "refuses_rounding": False,
}
_READERS = {  # Whether training shuffled and repeated, by the kind of reader.
    "table.shuffle": False,
    "table.repeat": False,
    "records.shuffle": True,
    "records.repeat": True,
    "config.shuffle": True,
    "config.repeat": True,
}
_COLUMNS = dict.fromkeys(["infer_dates", "infer_text", "standardize", "choose_positive", "leave_out_ids"], False)
_COLUMNS |= {"guess_dates": True, "reconcile_cells": False, "scale_words": False}
_NOTED_CHANGE = re.compile(r"(\S+): (?=(.*) -> (.*))")
_LONGEST_TEXT = 120  # Today, a longer setting is shortened.


def upgrade(kind: Literal["manifest", "record", "model state"], stored: Any, version: int) -> Any:
    """Returns a manifest, a run.json or the skeleton of a model's state as today's format has it."""
    if version == FORMAT:
        return stored
    return {"manifest": _manifest, "record": _record, "model state": _model_state}[kind](stored)


def _manifest(stored: Json) -> Json:
    return stored | {"sections": _sections(stored.get("sections", {}))}


def _sections(stored: Json) -> Json:
    sections = dict(stored)
    if run := sections.pop("run", None):
        sections["setup"] = _setup(run)
        sections["progress"] = _progress(run)
    if "average" in sections:  # It began with the initial weights, so no share of it is empty.
        sections["average"] = {"empty_share": 0.0, "covers_buffers": False}
    if export := sections.get("export"):
        sections["setup"] = _setup({"seed": export["seed"], "settings": {export["model"]: export["settings"]}})
        sections["export"] = {key: export[key] for key in export if key not in ("format", "seed", "settings")}
    return sections


def _progress(run: Json) -> Json:
    progress = {key: run[key] for key in _SAME_PROGRESS if key in run}
    progress["feature_shapes"] = run.get("features", {})
    if not run.get("sets_epoch"):  # Each pass was shuffled as the first.
        progress["earlier_epochs"] = progress.get("earlier_epochs", 0) + progress.pop("first_epoch", 0)
    return progress


def _setup(run: Json) -> Json:
    is_partial = not run.get("setup")
    stored = _first_settings(run.get("settings", {})) if is_partial else run["setup"]
    settings = {
        _OWNERS.get(owner, owner): {key: redact(key, text) for key, text in texts.items()}
        for owner, texts in stored.items()
    }
    if not run.get("sets_epoch"):
        settings["input"] = settings.get("input", {}) | {"set_epoch": "False"}

    environment = {"estimator": "0.1.0", "workers": str(run.get("workers", 1))} | run.get("versions", {})
    if run.get("threads"):
        environment["threads"] = str(run["threads"])
    notes = [each for each in run.get("history", ()) if not _quotes_secret(each["text"])]
    data = {"identity": run.get("input"), "checksum": run.get("input_checksum"), "description": "the earlier input"}
    return {
        "seed": run["seed"],
        "settings": settings,
        "code": {"model code": _comparable(run.get("code", {}))},
        "data": data if "fit" in settings or data["identity"] else None,
        "environment": environment,
        "defaults": _DEFAULTS | _COLUMNS | _READERS | _default_optimizers(settings.get("model", {})),
        "is_partial": is_partial,
        "skip_steps": run.get("skip_steps", []),
        "guards_updates": run.get("guards", is_partial),
        "history": [[each["step"], "note", each["kind"], "", each["text"]] for each in notes],
    }


def _quotes_secret(note: str) -> bool:
    return any(has_secret(key, old) or has_secret(key, new) for key, old, new in _NOTED_CHANGE.findall(note))


def _comparable(code: Json) -> Json:
    """Functions and numbers have the same fingerprints today. Classes, layers and other values have others."""
    return {key: text for key, text in code.items() if not (key.startswith(("class ", "the ")) or text.startswith("#"))}


def _first_settings(stored: Json) -> Json:
    """The model's come first, under the name of its class."""
    settings = {
        owner: {key: text for key, text in texts.items() if len(text) <= _LONGEST_TEXT and text.isprintable() and text}
        for owner, texts in stored.items()
        if owner not in ("RunConfig", "KeepConfig")
    }
    for name in list(settings)[:1]:
        own = {key: text for key, text in settings.pop(name).items() if not key.startswith("network.")}
        settings["model"] = own | {"(type)": name}
    return settings


def _default_optimizers(model: Json) -> Json:
    """A canned model recorded the optimizer that it had chosen as if it had been given."""
    is_default = {
        "Adagrad": model.get("optimizer.learning_rate") == "0.05",
        "Ftrl": model.get("optimizer.l1") == model.get("optimizer.l2") == "0.0",
        "ByPrefix": "dnn_optimizer" in model,
    }
    return {"optimizer": model["optimizer"]} if is_default.get(model.get("optimizer", "")) else {}


def _record(stored: Json) -> Json:
    closing = stored.get("closing", {})
    record: Json = {"seed": stored.get("seed"), "results": {}, "notes": {}}
    if "run" in stored:
        record["setup"] = _setup(stored["run"])
    if ended := stored.get("ended"):
        record["ended"] = ended if "kind" in ended else ended | _ending(ended["reason"])
        record["results"] = _results(closing, ended)
    if "threshold" in closing:
        record["notes"]["thresholds"] = {closing["threshold"]["key"]: closing["threshold"]["result"]}
    if "forked_from" in stored:
        record["notes"]["forked_from"] = stored["forked_from"]
    if "folds" in stored:
        record["notes"]["folds"] = stored["folds"]
        record["setup"] = _ensemble_setup(stored["seed"], closing.get("blend", {}).get("key", []))
    if "blend" in closing:
        runs = [run for member in closing["blend"]["key"] for run in member]
        record["notes"]["blend"] = [[step, file["crc32c"]] for step, file, _ in runs]
    return record


def _ending(reason: str) -> Json:
    if interrupted := re.fullmatch(r"interrupted by (SIG\w+)", reason):
        return {"kind": "interrupted", "signal": interrupted[1]}
    return {"kind": next((kind for start, kind in _ENDINGS.items() if reason.startswith(start)), "stopped")}


def _results(closing: Json, ended: Json) -> Json:
    """A result was kept when training went on. It is today's only if it is of the last weights."""
    current = {
        name: closing[name]
        for name in ("evaluation", "export")
        if name in closing and (closing[name]["key"]["weights"] or [None])[0] == ended["step"]
    }
    results = {}
    if "evaluation" in current:
        results["evaluation"] = {"key": None, "metrics": current["evaluation"]["result"]}
    if "export" in current:
        folder = current["export"]["key"]["to"]
        key = {"to": folder[0] if isinstance(folder, list) else folder, "changes": []}
        results["export"] = current["export"]["result"] | {"key": key}
    return results


def _ensemble_setup(seed: int, members: list[Any]) -> Json:
    """An Ensemble recorded only its members' settings, and only once they were blended."""
    types = [runs[0][2]["settings"]["(type)"] for runs in members]
    listed = {"members": f"[{', '.join(types)}]"} if types else {}
    return _setup({"seed": seed}) | {"settings": {"model": listed}}


def _model_state(stored: Any) -> Any:
    """An export nests its model's state, and an Ensemble those of its members' exports."""
    if isinstance(stored, list) and stored and isinstance(stored[0], dict):
        return list(map(_model_state, stored))
    if not isinstance(stored, dict):
        return stored
    if stored.keys() == {"mean", "scale", "offset"} and isinstance(stored["offset"], str):  # A regressor's labels.
        return {"offset": stored["mean"], "scale": stored["scale"], "standardized": True}
    state = {key: _model_state(value) for key, value in stored.items()}
    if {"member", "share", "sections"} <= state.keys():
        state["sections"] = _sections(state["sections"])
    return state
