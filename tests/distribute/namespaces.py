"""Runs a chief, a worker, a ps and an evaluator in network namespaces of their own, and cuts one of them off.

    sudo python tests/distribute/namespaces.py [ROLE ...]

Nothing tells the others of the cut: packets just stop, as when a cable is pulled. They must end within the timeout and
name the task, and a restart must give the bits of an unbroken run. It needs Linux, root and iproute2, so `make test`
leaves it out. The namespaces are joined only to each other, and are removed at the end.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from estimator import latest_checkpoint

HOSTS = {"chief": "192.0.2.1", "worker": "192.0.2.2", "ps": "192.0.2.3", "evaluator": "192.0.2.4"}
TIMEOUT_SECS = 20
SLACK_SECS = 25  # To tell the dead from the slow, and to exit.
CONFIG = Path(__file__).parents[2] / "configs" / "census.yaml"
OVERRIDES = [
    "train.max_steps=500",
    "run_config.save_checkpoints_steps=100",
    f"run_config.cluster_timeout_secs={TIMEOUT_SECS}",
    f"run_config.evaluation_master={HOSTS['evaluator']}:2222",
]


def namespace(name):
    return f"estimator-{os.getpid()}-{name}"


def ip(name, words):
    subprocess.run(["ip", "-netns", namespace(name), *words.split()], check=True)


@contextlib.contextmanager
def network():
    """Gives each role a namespace, with a cable to a bridge in one more."""
    with contextlib.ExitStack() as cleanup:
        for name in ["switch", *HOSTS]:
            subprocess.run(["ip", "netns", "add", namespace(name)], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", namespace(name)])
        ip("switch", "link add name switch up type bridge")
        for role, host in HOSTS.items():
            ip("switch", f"link add name {role} type veth peer name eth0 netns {namespace(role)}")
            ip("switch", f"link set dev {role} master switch up")
            ip(role, f"address add {host}/24 dev eth0")
            ip(role, "link set dev eth0 up")
            ip(role, "link set dev lo up")
        yield


@contextlib.contextmanager
def job(model_dir):
    """Starts the same command in each namespace, and yields the processes by role."""
    cluster = {role: [f"{host}:2222"] for role, host in HOSTS.items()}
    command = [sys.executable, "-m", "estimator", "train", CONFIG, f"model_dir={model_dir}", *OVERRIDES]
    with contextlib.ExitStack() as cleanup:
        tasks = {}
        for role in HOSTS:
            log = cleanup.enter_context(log_of(model_dir, role).open("w"))
            env = os.environ | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role}})}
            task = subprocess.Popen(["ip", "netns", "exec", namespace(role), *command], env=env, stdout=log, stderr=log)
            tasks[role] = cleanup.enter_context(task)
            cleanup.callback(task.kill)
        yield tasks


def log_of(model_dir, role):
    return model_dir.with_name(f"{model_dir.name}-{role}.log")


def finish(model_dir):
    """Runs the job to its end, and returns the weights and the optimizer's state."""
    with job(model_dir) as tasks:
        failed = [role for role, task in tasks.items() if task.wait(600)]
    if failed:
        sys.exit("\n".join(f"The {role} failed:\n{log_of(model_dir, role).read_text()}" for role in failed))
    return [(latest_checkpoint(model_dir) / f"{part}.safetensors").read_bytes() for part in ("variables", "optimizer")]


def cut_off(victim, model_dir):
    """Prints how each task ended, and tells whether all did so in time and the others named the victim."""
    with job(model_dir) as tasks:
        while not latest_checkpoint(model_dir) and all(task.poll() is None for task in tasks.values()):
            time.sleep(0.05)
        ip("switch", f"link set dev {victim} nomaster")
        cut, seconds = time.monotonic(), {}
        while len(seconds) < len(tasks) and (elapsed := time.monotonic() - cut) < TIMEOUT_SECS + SLACK_SECS:
            seconds = {role: elapsed for role, task in tasks.items() if task.poll() is not None} | seconds
            time.sleep(0.1)
    ip("switch", f"link set dev {victim} master switch")

    print(f"With the {victim} cut off:")
    passed = True
    for role, task in tasks.items():
        lines = log_of(model_dir, role).read_text().splitlines()
        error = next((line for line in lines if line.startswith("error:")), "")
        print(f"  {role}: " + (f"status {task.returncode} after {seconds[role]:.0f} s" if role in seconds else "hung"))
        for line in dict.fromkeys(line for line in lines if line.startswith(("warning:", "error:"))):
            print(f"    {line}")
        passed &= task.returncode == 1 and (role == victim or HOSTS[victim] in error)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("victims", nargs="*", default=["worker"], metavar="ROLE", help="whom to cut off, in turn")
    victims = parser.parse_args().victims
    if not set(victims) <= set(HOSTS):
        parser.error(f"The roles are {', '.join(HOSTS)}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it, too, removes the namespaces.
    passed = True
    with network(), tempfile.TemporaryDirectory() as folder:
        unbroken = finish(Path(folder, "unbroken"))
        for victim in victims:
            passed &= cut_off(victim, Path(folder, victim))
            is_exact = finish(Path(folder, victim)) == unbroken
            print(f"  The restart {'matches' if is_exact else 'differs from'} the unbroken run.", flush=True)
            passed &= is_exact
    print("Passed." if passed else "Failed.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
