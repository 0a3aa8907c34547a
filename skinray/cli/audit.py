"""`skinray audit`"""

from typing import Annotated

import typer

from skinray.cli.evaluate import print_overlap
from skinray.cli.options import Data, Model, Split


def audit(
    model: Model,
    data: Data,
    out: Annotated[str, typer.Option(metavar="DIR", help="The directory for audit.json and the dictionary's images.")],
    split: Split = "test",
    images: Annotated[int, typer.Option(help="The maximum number of images. Each is scored 12 times.")] = 200,
) -> None:
    """Test a model with added artefacts, and test its heatmaps."""
    from skinray import storage
    from skinray.devices import configure_malloc
    from skinray.evaluation import AUDIT_FILE, audit_model

    configure_malloc()
    report = audit_model(model, data, out, split, images)
    print_overlap(report)
    flip_rates = ", ".join(f"{name} {test['flip_rate']:.0%}" for name, test in report["artefacts"].items())
    print(f"Of {report['n']:,} {'synthetic ' * report['synthetic']}images, the diagnosis changes with: {flip_rates}")
    deletion = report["deletion"]
    print(
        f"Removing {deletion['removed'][-1]:.0%} of the frame takes confidence from {deletion['random'][0]:.2f} to"
        f" {deletion['highlighted'][-1]:.2f} where it is highlighted, and to {deletion['random'][-1]:.2f} at random:"
        f" the heatmaps {'beat' if deletion['beats_random'] else 'do not measurably beat'} random regions."
    )
    if lesion := report["lesion"]:
        print(
            f"{lesion['heat_inside']:.0%} of the saliency is in the lesion, which is {lesion['area']:.0%} of the frame."
        )
    print(f"Wrote {AUDIT_FILE} to {storage.normalize_uri(out)}")
