"""The `skinray tune` command."""

from typing import Annotated

import typer

from skinray.cli.options import Data, Overrides


def tune(
    sweep: Annotated[str, typer.Argument(help="A YAML file, or causalproto, mica or an -ablation sweep.")],
    data: Data,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new directory, or an interrupted sweep to resume.")],
    overrides: Overrides = None,
) -> None:
    """Compare configurations over the same seeds, and keep the best model. The same command resumes."""
    from skinray import storage, tuning
    from skinray.config import parse_overrides

    sweep_config = tuning.load_sweep(sweep, parse_overrides(overrides or []))

    def print_trial(config: tuning.TrialConfig, trial: tuning.TrialRecord) -> None:
        metric = sweep_config.metric
        score = trial.validation_metrics.get(metric)
        outcome = f"{trial.status}: {trial.error}" if score is None else f"validation {metric} {score:.3f}"
        print(f"{config.name}, seed {trial.seed}: {outcome}", flush=True)

    tuning.tune(sweep_config, data, out, print_trial)
    print(f"\n{storage.read_bytes(storage.join(out, tuning.SUMMARY_MARKDOWN_FILE)).decode()}")
    print(f"The tables, best.yaml and the best configuration's model are in {storage.normalize_uri(out)}")
