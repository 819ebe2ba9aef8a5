"""The arguments, options and exit status that several commands share."""

from typing import Annotated

import typer
from typer import Argument, Option

Text = str | None
Texts = list[str] | None
Store = Annotated[str, Argument(metavar="STORE", help="A store: a directory or a URL.")]
Images = Annotated[str, Argument(metavar="IMAGES", help="A file, a directory, a manifest or a URL.")]
ModelFile = Annotated[str, Argument(metavar="MODEL", help="The model's file.")]
Descriptors = Annotated[
    Texts, Option("--descriptor", "-d", metavar="SPEC", help="Such as lbp. Repeatable.", show_default="micrograph")
]
TrustedDescriptors = Annotated[
    Texts, Option("--descriptor", "-d", metavar="MODULE.CLASS", help="Allow a descriptor of your own to run.")
]
Features = Annotated[Text, Option(metavar="SELECTION", help="Such as micrograph/Q39.", show_default="all")]
CLASSIFIERS = "auto, lda, kernel, svm, ridge, logistic, knn or forest."
Classifier = Annotated[Text, Option(metavar="SPEC", help=CLASSIFIERS, show_default="lda, or ridge for numbers")]
Target = Annotated[
    Text, Option(metavar="COLUMN", help="Predict this column; numbers by regression.", show_default="label")
]
Where = Annotated[Text, Option(metavar="EXPRESSION", help="Select rows, as in 'label!=oak' or 'image~north/*'.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
ExifOrientation = Annotated[
    Text, Option(metavar="displayed|stored", help="Which pixels of a rotated photograph were annotated.")
]
Resample = Annotated[bool, Option(help="Resample images that state another pixel size than the model's.")]
Weights = Annotated[Text, Option(metavar="FILE", help="The backbone's weights, if not downloaded.")]
Thumbnails = Annotated[bool, Option(help="Include thumbnails of the images in the report.")]


def exit_with_status(has_failures: object) -> None:
    """End the command with status 3 if `has_failures`, and otherwise 0."""
    raise typer.Exit(3 if has_failures else 0)
