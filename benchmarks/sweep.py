"""Time a sweep of 8 configurations × 5 seeds of `causalproto` against one cold `skinray train`, and compare metrics.

    python -m benchmarks.sweep DATASET --out DIR

Pruning is off, so all 40 trials run. DIR keeps the run and the sweep.
"""

import json
from pathlib import Path

import pandas as pd
import yaml

from benchmarks.commands import SKINRAY, create_parser, time_command
from skinray.config import load_recipe

TRIAL_COUNT = 40


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    defaults = load_recipe("causalproto").model.model_dump()
    space = {f"model.{key}": [defaults[key], 2 * defaults[key]] for key in ("lambda1", "lambda2", "beta")}
    config_path = options.out / "sweep.yaml"
    config_path.write_text(yaml.safe_dump({"recipe": "causalproto", "space": space, "stop_weak": False}))

    run_directory = options.out / "run"
    run_seconds = time_command(SKINRAY, "train", "causalproto", "--data", options.dataset, "--out", run_directory)
    print(f"one cold run {run_seconds:6.0f} s", flush=True)
    sweep_directory = options.out / "sweep"
    sweep_seconds = time_command(SKINRAY, "tune", config_path, "--data", options.dataset, "--out", sweep_directory)
    trials = pd.read_parquet(sweep_directory / "trials.parquet")
    assert trials["status"].tolist() == ["complete"] * TRIAL_COUNT
    print(
        f"{TRIAL_COUNT} trials    {sweep_seconds:6.0f} s: {sweep_seconds / run_seconds:.2f}× one cold run, "
        f"{TRIAL_COUNT * run_seconds / sweep_seconds:.1f}× as fast as {TRIAL_COUNT}"
    )

    run_metrics = json.loads((run_directory / "history.json").read_text())["best"]["val"]
    equal_count = sum(trials[f"val_{name}"][0] == value for name, value in run_metrics.items())
    print(f"the first trial equals the cold run in {equal_count} of {len(run_metrics)} validation metrics")


if __name__ == "__main__":
    main()
