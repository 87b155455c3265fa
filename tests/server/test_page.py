from playwright.sync_api import expect, sync_playwright

from tests.support.otlp_json import JSON, reading, xid_record
from tests.support.outside import program
from tests.support.processes import Server, fetch

HOSTILE = "</script><img src=x onerror=alert(1)>'\"{{7*7}}\x1b[2J"
CONFIG = "playbooks: [{name: drain, match: {kind: fault}, steps: [{action: command, argv: [drain-node]}]}]"


def test_the_page_follows_the_analyzer_and_keeps_users_text_as_text(tmp_path):
    chromium, trouble = program("chromium"), []
    (tmp_path / "config.yaml").write_text(CONFIG)
    expect.set_options(timeout=30_000)
    with Server(tmp_path, "analyzer", "--config", "config.yaml") as analyzer, sync_playwright() as playwright:

        def fail(node):
            fetch(f"{analyzer.url}/v1/metrics", reading(node, HOSTILE), JSON)
            fetch(f"{analyzer.url}/v1/logs", xid_record(node, 79), JSON)

        page = playwright.chromium.launch(executable_path=chromium).new_page()
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda request: request.url.startswith(analyzer.url) or trouble.append(request))
        page.goto(analyzer.url)
        expect(page.locator("h1")).to_have_text("No GPU is reporting")

        fail("n1")
        expect(page.locator("#open")).to_contain_text(HOSTILE)
        expect(page.locator("#actions")).to_contain_text("would have run")
        expect(page.locator("img")).to_have_count(0)

        page.locator("summary").click()
        fail("n2")
        expect(page.locator("h1")).to_have_text("2 open findings: 2 critical")
        expect(page.locator("details[open]")).to_have_count(1)
        assert trouble == []

        assert analyzer.stop() == 0
        expect(page.locator("#offline")).to_be_visible()
        assert "\x1b" not in analyzer.output()
