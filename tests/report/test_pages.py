"""Reports and the notebook display in headless Chromium."""

import re

import pytest
from PIL import Image

import skinray
from skinray.batch import score_archive
from skinray.errors import InputError
from skinray.evaluation import audit_model, evaluate_model
from skinray.report import write_report
from skinray.results import ResultsWriter, to_table
from tests.support.archives import encode_lesion, write_archive
from tests.support.images import encode_image

pytestmark = pytest.mark.slow

MARKUP_NAME = "<img src=x onerror=alert(1)>\"'&{{7*7}} $x^$ <!--"


@pytest.fixture(scope="module")
def results(tmp_path_factory, make_model, mica_model):
    """The RESULTS of 15 files under a MICA model, and then under a CausalProto model that abstains."""
    directory = tmp_path_factory.mktemp("report")
    files = {f"{seed}.jpg": encode_lesion(seed) for seed in range(12)}
    files[f"{MARKUP_NAME}.jpg"] = encode_lesion(12)
    files["truncated.jpg"] = encode_lesion(0)[:900]
    files["black.png"] = encode_image(Image.new("RGB", (64, 64)), "PNG")
    archive = write_archive(directory / "archive", files)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("skinray.batch.job.has_cluster_address", lambda: False)
        for model in (mica_model, make_model("causalproto", abstain=True)):
            score_archive(archive, model, directory / "results")
    return directory / "results"


def test_review_queue_shows_every_case_in_order_of_malignancy(open_report, results):
    page = open_report(results)
    malignancies = page.locator("[data-status=ok]").evaluate_all("(cards) => cards.map((c) => +c.dataset.malignancy)")
    assert len(malignancies) > 8
    assert malignancies == sorted(malignancies, reverse=True)
    assert malignancies[0] > malignancies[-1]
    assert page.locator(".case").count() == 15
    assert page.locator(".tile.highlighted").count() == 2
    assert "blank" in page.locator("[data-uri$='black.png']").text_content()


def test_review_queue_shows_prototypes_and_switches_heatmaps(open_report, results):
    card = open_report(results).locator(".case").first
    prototype = card.locator(".matches div").first
    assert "data:image/jpeg" in prototype.evaluate("(div) => getComputedStyle(div).backgroundImage")
    initial_overlay = card.locator(".overlay").get_attribute("src")
    card.locator("[data-overlay]").nth(1).click()
    assert card.locator(".overlay").get_attribute("src") != initial_overlay


def test_review_queue_filters_by_status_malignancy_and_filename(open_report, results):
    page = open_report(results)
    page.select_option("[name=status]", "error")
    assert "truncated.jpg" in page.locator(".case:visible").text_content()
    page.select_option("[name=status]", "")
    page.fill("[name=malignancy]", "100")
    assert page.locator(".case:visible").count() == 0
    page.fill("[name=malignancy]", "0")
    page.fill("[name=uri]", "ONERROR")
    assert page.locator(".case:visible .file").text_content().endswith(f"{MARKUP_NAME}.jpg")


def test_concept_correction_in_the_page_matches_intervene(open_report, results, mica_model):
    model = skinray.load(mica_model)
    card = open_report(results, model=mica_model).locator(".case").first
    (result,) = model.predict(card.get_attribute("data-uri"))
    corrections = {}
    for item in result.evidence[:3]:
        corrections[item.name] = item.value < 0.5
        card.get_by_label(f"{item.name} is present").click()
        expected = model.intervene(result, corrections)
        expected_malignancy = sum(expected["probabilities"][name] for name in model.manifest.malignant)
        match = re.search(r": (.+?) >?(\d+)%, malignant [<>]?(\d+)%", card.locator(".corrected").inner_text())
        assert match[1] == expected["diagnosis"]
        assert int(match[2]) == pytest.approx(100 * expected["confidence"], abs=1.5)
        assert int(match[3]) == pytest.approx(100 * expected_malignancy, abs=1.5)
    card.get_by_text("Undo").click()
    assert card.locator(".corrected").is_hidden()


def test_truncated_review_queue_states_the_total_count(open_report, results, mica_model):
    page = open_report(results, model=mica_model, cases=3)
    assert page.locator("[data-status=ok]").count() == 3
    assert "the first 3 of 14" in page.inner_text("body")


def test_review_queue_never_opens_the_uri_of_an_upload(open_report, mica_model, tmp_path):
    (tmp_path / "private.jpg").write_bytes(encode_lesion(0))
    (result,) = skinray.load(mica_model).predict(tmp_path / "private.jpg")
    ResultsWriter(tmp_path / "results", result.model_id).commit(to_table([result]))
    page = open_report(tmp_path / "results")
    assert "not available" in page.inner_text(".case")
    assert "image/jpeg" not in page.content()


def test_run_report_finds_the_evaluation_and_audit(open_report, causalproto_model, lesions, tmp_path):
    run = skinray.load(causalproto_model).set_prior({"mel": 1, "nv": 3, "bcc": 1}, out=tmp_path / "run").uri
    assert "No evaluation was found" in open_report(run).inner_text("body")
    metrics = evaluate_model(run, lesions.uri, tmp_path / "eval")
    audit_model(run, lesions.uri, tmp_path / "audit", max_image_count=4)
    page = open_report(run)
    expected_counts = [str(count) for row in metrics["classes"].values() for count in row["called"].values()]
    assert page.locator("#confusion td[style]").all_inner_texts() == expected_counts
    assert page.locator("#prototypes img").count() == 9
    assert page.locator("#artefacts tr").count() == 6
    with pytest.raises(InputError, match=r"no metrics\.json"):
        write_report(run, tmp_path / "page.html", evaluation=tmp_path / "audit")


def test_notebook_display_shows_each_explanation(browser, mica_model, tmp_path):
    path = tmp_path / f"{MARKUP_NAME}.jpg"
    path.write_bytes(encode_lesion(1))
    results = skinray.load(mica_model).predict([path, b"not an image"])
    page = browser.new_page()
    page.set_content(results._repr_html_())
    assert page.locator(".explanation").all_text_contents() == [results[0].explanation, results[1].error]
    assert page.locator("img").count() == 1
    assert results[0].explanation in results[0]._repr_html_()
