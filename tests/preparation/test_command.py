from typer.testing import CliRunner

from skinray.cli import app
from tests.support.sources import make_jpeg_files, write_files


def run_prepare(directory, labels: list[str], *options: str) -> str:
    """Run the command on four images and one missing file for each of `labels`, and return its output on one line."""
    rows = [f"{index}-{number},{label}" for index, label in enumerate(labels) for number in range(5)]
    files = make_jpeg_files(*(f"{index}-{number}.jpg" for index in range(len(labels)) for number in range(4)))
    write_files(directory, files | {"labels.csv": "\n".join(["file,label", *rows])})
    arguments = [f"{directory}/labels.csv", "--format=csv", f"--out={directory}/out", "--image-column=file", *options]
    result = CliRunner().invoke(app, ["prepare", *arguments])
    assert result.exit_code == 0, result.exception
    return " ".join(result.stdout.split())


def test_prepare_command_prints_class_counts_and_drops(cluster, tmp_path):
    output = run_prepare(tmp_path, ["[/bold] :cat:", "nv"], "--malignant=[/BOLD] :cat:", "--folds=4", "--fold=3")
    assert "[/bold] :cat: 2 1 1 4 nv (nevus) 2 1 1 4 all 4 2 2 8" in output
    assert "Dropped 2, image file is missing: 0-4, 1-4" in output
    assert "Malignant: [/bold] :cat: Benign: nv" in output
    assert "Unknown" not in output


def test_prepare_command_names_unknown_classes_and_the_options_that_settle_them(cluster, tmp_path):
    output = run_prepare(tmp_path, ["Bowen's disease", "lesion x", "lesion y"], "--benign=lesion y")
    assert "Malignant: bowen's disease Benign: lesion y Unknown malignancy: lesion x." in output
    assert "--malignant 'lesion x' or --benign 'lesion x'" in output
