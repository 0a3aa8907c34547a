import numpy as np
import pytest

from skinray.evaluation.isic_submission import format_submission


@pytest.mark.parametrize(
    ("classes", "expected_columns", "expected_row"),
    [
        (["akiec", "mel"], "MEL,NV,BCC,AKIEC,BKL,DF,VASC", [0.75, 0, 0, 0.25, 0, 0, 0]),
        (["SCC", "nevus"], "MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK", [0, 0.75, 0, 0, 0, 0, 0, 0.25, 0]),
        (["=wart", "mel"], "'=wart,mel", [0.25, 0.75]),
    ],
)
def test_format_submission_uses_the_columns_of_a_challenge(classes, expected_columns, expected_row):
    header, row = format_submission(["ISIC_1"], classes, np.array([[0.25, 0.75]])).decode().splitlines()
    assert header == f"image,{expected_columns}"
    assert list(map(float, row.split(",")[1:])) == expected_row
