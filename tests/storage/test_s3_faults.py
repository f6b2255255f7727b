"""S3 as it is met in practice: with narrow rights, and over a network that breaks transfers."""

import collections
import functools

import pytest

from estimator import latest_checkpoint, load_export, load_variable, storage
from estimator.cli import main
from estimator.errors import CheckpointError, EstimatorError, NotFittedError
from tests.helpers import Noisy, weights_of
from tests.run.runs import X, names_in, train

Response = pytest.importorskip("werkzeug").Response


def error(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>As the test wants.</Message></Error>", status)


def rights_under(prefix, request, forward):
    """Allows only `prefix*`, in keys and in listings. A missing key is forbidden too, as on Amazon's service."""
    key = request.path[1:].partition("/")[2]
    if not (key or request.args.get("prefix", "")).startswith(prefix):
        return error(403, "AccessDenied")
    response = forward()
    return error(403, "AccessDenied") if key and response.status_code == 404 else response


def test_rights_under_the_model_dir_are_enough(bucket, intercept, tmp_path):
    intercept(functools.partial(rights_under, "team/run/"))
    run = f"{bucket}/team/run"
    assert latest_checkpoint(run) is None
    with pytest.raises(NotFittedError):
        load_variable(run, "w")

    train(run, 7, keep=1)
    remote, local = train(run, 12, keep=1), train(tmp_path, 12)

    assert weights_of(remote) == weights_of(local)
    assert names_in(run) == ["ckpt-00000012"]
    assert list(load_export(remote.export(f"{run}/export"), model=Noisy()).predict(X)) == list(local.predict(X))
    with pytest.raises(EstimatorError, match="check the credentials and their rights"):
        train(f"{bucket}/team/other", 1)


def test_commands_need_no_rights_above_the_model_dir(s3, bucket, intercept, tmp_path):
    run = f"{bucket}/run"
    s3.pipe_file(f"{run}/data/1.csv", b"a,y\n1,2\n2,3\n3,5\n")
    (config := tmp_path / "run.yaml").write_text(
        f"model_dir: {run}\nestimator: {{type: LinearRegressor}}\nexport: {{}}\n"
        f"train: {{input: {{type: csv, path: '{run}/data/*.csv', label: y, batch_size: 2}}, max_steps: 2}}\n"
        f"eval: {{input: {{type: csv, path: '{run}/data/1.csv', label: y}}}}\n"
    )
    intercept(functools.partial(rights_under, "run/"))

    assert main(["train", str(config)]) == main(["inspect", run]) == 0
    assert main(["predict", f"{run}/export", "--input", f"{run}/data/1.csv", "--output", f"{run}/scores.csv"]) == 0
    assert len(s3.cat_file(f"{run}/scores.csv").splitlines()) == 4


def test_a_checkpoint_that_may_not_be_read_does_not_pass_for_a_missing_one(s3, bucket, intercept):
    train(bucket, 3)
    files = s3.find(bucket)
    intercept(lambda request, _: error(403, "AccessDenied") if request.path.endswith("manifest.json") else None)

    with pytest.raises(CheckpointError, match="check the credentials and their rights"):
        train(bucket, 6)
    assert s3.find(bucket) == files


def test_broken_uploads_and_downloads_are_tried_again(bucket, intercept, tmp_path):
    tries = collections.Counter()

    def break_the_first(request, forward):
        tries[request.method, request.path] += 1
        if tries[request.method, request.path] > 1:
            return None
        if request.method == "PUT":
            request.get_data()
            return error(400, "IncompleteBody")
        if request.method == "GET" and request.path.endswith("variables.safetensors"):
            whole = forward()
            return Response(iter([whole.data[:9]]), whole.status, whole.headers)  # It promises more than it sends.

    intercept(break_the_first)
    train(bucket, 3)

    assert weights_of(train(bucket, 6)) == weights_of(train(tmp_path, 6))
    assert not [name for name in storage.names_in(storage.resolve(bucket)) if name.startswith("damaged")]


def test_a_broken_part_is_tried_again_even_without_the_right_to_abort(s3, bucket, intercept, tmp_path, monkeypatch):
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda *arguments, **options: 5 << 20)
    (draft := tmp_path / "draft").write_bytes(content := bytes(range(256)) * (40 << 10))
    faults = [error(400, "BadDigest")]

    def answer(request, forward):
        if request.args.get("partNumber") == "2" and faults:
            request.get_data()
            return faults.pop()
        return error(403, "AccessDenied") if request.method == "DELETE" else None

    intercept(answer)
    storage.publish(draft, storage.resolve(f"{bucket}/large"))

    assert not faults and s3.cat_file(f"{bucket}/large") == content
