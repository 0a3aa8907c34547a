"""ray job submit -- python jobs/score_archive.py ARCHIVE --model MODEL --out RESULTS"""

from skinray.cli.jobs import run_command

if __name__ == "__main__":
    run_command("score")
