"""ray job submit -- python jobs/train.py RECIPE --data DATASET --out RUN [--workers N] [--set KEY=VALUE ...]"""

from skinray.cli.jobs import run_command

if __name__ == "__main__":
    run_command("train")
