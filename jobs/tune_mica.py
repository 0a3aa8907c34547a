"""ray job submit -- python jobs/tune_mica.py [--data DATASET --out DIR] [--set KEY=VALUE ...]"""

from skinray.cli.jobs import run_sweep

if __name__ == "__main__":
    run_sweep("mica")
