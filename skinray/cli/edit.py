"""`skinray edit`"""

from typing import Annotated

import typer

from skinray.cli.options import Model, format_metrics
from skinray.errors import InputError


def edit(
    model: Model,
    out: Annotated[str, typer.Option(metavar="MODEL", help="A new or empty directory for the edited model.")],
    prior: Annotated[
        list[str] | None, typer.Option(metavar="CLASS=NUMBER", help="A fraction or count. Repeat it for every class.")
    ] = None,
    switch_off: Annotated[
        list[str] | None, typer.Option(metavar="PROTOTYPE", help="A prototype's name or image id. Repeatable.")
    ] = None,
    malignant: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Mark a class as malignant. Repeatable.")
    ] = None,
    benign: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Mark a class as benign. Repeatable.")
    ] = None,
) -> None:
    """Save a copy of a model with another class prior, fewer prototypes, or corrected malignancy."""
    if not (prior or switch_off or malignant or benign):
        raise InputError("there is nothing to change: give --prior, --switch-off, --malignant or --benign")
    class_prior = dict(map(_parse_prior, prior or []))
    if len(class_prior) < len(prior or []):
        raise InputError("the prior names a class twice")

    from skinray import storage
    from skinray.bundle import BundleEditor

    editor = BundleEditor(model)
    if class_prior:
        editor.set_prior(class_prior)
    if switch_off:
        editor.remove_prototypes(switch_off)
    editor.set_malignancy(malignant or [], benign or [])
    manifest = editor.save(out)
    print(f"Validation: {format_metrics(manifest.metrics)}")
    if malignant or benign:
        print(f"Malignant classes: {', '.join(manifest.malignant) or 'none'}")
    if unknown := manifest.unknown_malignancy:
        print(f"Classes of unknown malignancy, which --malignant or --benign sets: {', '.join(unknown)}")
    print(f"Model {manifest.id} is in {storage.normalize_uri(out)}")


def _parse_prior(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        return name.strip(), float(number)
    except ValueError:
        raise InputError(f"--prior {text}: write it as CLASS=NUMBER, such as melanoma=0.05") from None
