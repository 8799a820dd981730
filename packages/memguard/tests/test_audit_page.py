"""The audit's page in Chromium."""

import shutil
from dataclasses import replace

import pytest
from memguard_kit import fit, make_model, sentences

import memguard
from memguard.reports.audit_page import audit_page

HOSTILE = "</script><script>document.title='run'</script><img src=x>"

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    page, problems = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))

    def go(path):
        page.goto(path.as_uri())
        return page

    yield go
    assert problems == []


def column(page, number):
    return page.locator(f"#records tbody td:nth-child({number})").all_inner_texts()


@pytest.mark.slow
def test_the_table_sorts_and_filters(visit, tuned, tokenizer, texts, tmp_path):
    report = memguard.audit(
        tuned(), tokenizer, texts, policy=memguard.Policy(max_verbatim=1), out=tmp_path
    )
    page = visit(tmp_path / "report.html")
    assert page.inner_text("h1").startswith("Fail")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.get_by_role("button", name="Longest run").click()
    runs = sorted(row.longest_run for row in report.rows)
    assert column(page, 7) == list(map(str, reversed(runs)))
    page.get_by_role("button", name="Longest run").click()
    assert column(page, 7) == list(map(str, runs))
    page.get_by_role("button", name="Record", exact=True).click()
    assert column(page, 1) == [f"index {at}" for at in range(14)]

    page.select_option("#only", "action")
    assert column(page, 1) == [str(row.source) for row in report.rows if row.action]
    page.select_option("#only", "")
    page.fill("#search", "INDEX 1")
    assert column(page, 1) == [f"index {at}" for at in (1, 10, 11, 12, 13)]


def test_a_record_holding_a_script_is_shown_as_text(visit, tokenizer, tmp_path):
    text = f"{sentences([4])[0]} {HOSTILE}"
    model = fit(make_model(), [tokenizer(text).input_ids])
    secrets = memguard.Secrets(patterns=("<img.*",))
    records = [{"text": text, "who": HOSTILE}]
    memguard.audit(
        model, tokenizer, records, group_by="who", secrets=secrets, show_text=True, out=tmp_path
    )

    page = visit(tmp_path / "report.html")
    assert page.title() != "run"
    assert page.locator("img[src=x]").count() == 0
    assert HOSTILE in page.locator("dd.text").nth(1).inner_text()
    assert column(page, 5) == [HOSTILE]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "shown"), [("notes.jsonl", "50,000"), ("<" * 80 + "{}.txt", "7,")]
)
def test_fifty_thousand_records_stay_under_five_megabytes(
    visit, tuned, tokenizer, texts, tmp_path, file, shown
):
    report = memguard.audit(tuned(), tokenizer, texts, show_text=True)
    rows = [
        replace(report.rows[at % 14], file=file.format(at), line=at + 1, group=at, copies=at % 9)
        for at in range(50_000)
    ]
    (path := tmp_path / "report.html").write_text(audit_page(replace(report, rows=rows)))
    assert path.stat().st_size < 5_000_000

    page = visit(path)
    page.click("#next")
    assert page.inner_text("#count").startswith(f"51 to 100 of {shown}")
