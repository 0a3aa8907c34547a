"""Entry points of the scripts in `jobs/`, which `ray job submit` runs."""

import sys

from skinray.cli import main
from skinray.cli.demo import DEMO_OVERRIDES, write_demo_source

SYNTHETIC_OUTPUT_DIRECTORY = "skinray-demo"


def run_command(*command: str) -> None:
    """Run the skinray `command` with this process's arguments appended."""
    main([*command, *sys.argv[1:]])


def run_sweep(name: str) -> None:
    """Run `skinray tune name` with this process's arguments or, with none, a small sweep on synthetic lesions."""
    if sys.argv[1:]:
        run_command("tune", name)
        return
    from skinray import storage
    from skinray.cli.log_config import configure_logging
    from skinray.preparation import prepare

    configure_logging(verbose=False)
    print("No --data and --out were given, so this is a small sweep on synthetic lesions.", flush=True)
    output_uri = storage.join(SYNTHETIC_OUTPUT_DIRECTORY, f"{name}-sweep")
    dataset = prepare(write_demo_source(SYNTHETIC_OUTPUT_DIRECTORY), "synthetic", f"{output_uri}-dataset")
    overrides = [f"--set={override}" for override in (*DEMO_OVERRIDES[name], "seeds=[0,1]", "trials=6")]
    main(["tune", name, "--data", dataset.uri, "--out", output_uri, *overrides])
