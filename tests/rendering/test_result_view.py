"""The notebook display of results."""

import re

from skinray.rendering import render_notebook_html
from skinray.results import Result


def make_result(probabilities):
    diagnosis = max(probabilities, key=probabilities.get)
    return Result(
        uri="",
        version="1",
        model_id="model",
        status="ok",
        diagnosis=diagnosis,
        confidence=probabilities[diagnosis],
        probabilities=probabilities,
        prediction_set=[diagnosis],
        evidence=[],
    )


def test_render_notebook_html_makes_no_statement_about_malignancy():
    html = render_notebook_html([make_result({"type 7": 0.7, "bcc": 0.04, "nevus": 0.26})])
    assert "type 7 70%" in html
    assert not re.search("malignan|benign", html)


def test_render_notebook_html_shows_the_first_20_results_and_the_total():
    html = render_notebook_html([make_result({"melanoma": 0.999, "nevus": 0.001})] * 1001)
    assert html.count("<h3>melanoma &gt;99%</h3>") == 20
    assert "the first 20 of 1,001 results" in html
