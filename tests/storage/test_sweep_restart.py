from pathlib import Path

from estimator.cli import main

CONFIG = """\
estimator: LinearRegressor
train: {input: {type: csv, path: rows.csv, label: y}, max_steps: 2}
eval: {input: {type: csv, path: rows.csv, label: y}}
sweep: {parameters: {estimator.gradient_clip_norm: [1]}}
"""


def test_a_sweep_in_a_store_refuses_an_edit_and_restarts(bucket, s3, tmp_path, monkeypatch):
    def sweep(rows, *options):
        Path("rows.csv").write_text("x,y\n" + "".join(f"{x},{x}\n" for x in range(rows)))
        return main(["sweep", "sweep.yaml", f"model_dir={bucket}/run", *options])

    monkeypatch.chdir(tmp_path)
    Path("sweep.yaml").write_text(CONFIG)
    assert sweep(10) == 0
    record = s3.cat(f"{bucket}/run/sweep/sweep.json")

    assert [sweep(11), sweep(11, "--on-change=restart")] == [2, 0]
    assert s3.cat(f"{bucket}/run/previous/1/sweep/sweep.json") == record != s3.cat(f"{bucket}/run/sweep/sweep.json")
    assert s3.exists(f"{bucket}/run/previous/1/sweep/trial-000/ckpt-00000002/manifest.json")
