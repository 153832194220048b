"""The pages in a real browser, at a phone's width and with 200 settings."""

import shutil
from pathlib import Path

import pytest
from selenium import webdriver

from tfmcert.gate.judging import gate
from tfmcert.measure.setting import SettingRun
from tfmcert.report.brief import Context, brief
from tfmcert.report.history import History, render_history
from tfmcert.report.page import render
from tfmcert.store.folder import read_run

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="it needs chromium and chromedriver")
QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)
PHONE = 375


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    # Chromium's sandbox starts neither for root nor under Ubuntu's AppArmor, and these pages are the test's own.
    for flag in [*QUIET.split(), "no-sandbox"]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        metrics = dict(width=PHONE, height=700, deviceScaleFactor=1, mobile=False)
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        yield driver


def many(count, failing):
    stored = read_run(Path(__file__).parents[1] / "fixtures/format-1/run")[0]

    def copy(index):
        limits = stored.setting.thresholds.model_copy(update={"max_nmse": 0 if index == failing else None})
        label = f"<b>a_table_with_a_long_name_that_has_no_spaces_in_it_{index}"
        return SettingRun(stored.setting.model_copy(update={"label": label, "thresholds": limits}), stored.records)

    return [copy(index) for index in range(count)]


def show(browser, page, path):
    path.write_text(page, encoding="utf-8")
    browser.get(path.as_uri())


def assert_fits(browser):
    assert browser.execute_script("return document.documentElement.scrollWidth") <= PHONE
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
    assert not browser.find_elements("tag name", "b")


def test_the_one_failure_among_200_settings_is_on_the_first_screen(browser, tmp_path):
    outcome = gate(many(200, failing=137))
    show(browser, render(outcome, brief(outcome, Context()), "run"), tmp_path / "report.html")
    (finding,) = browser.find_elements("class name", "finding")
    assert "_137" in finding.text
    assert finding.rect["y"] + finding.rect["height"] < 700
    browser.find_element("partial link text", "_it_150").click()
    assert browser.find_element("css selector", ":target").is_displayed()
    assert_fits(browser)


def test_a_history_of_many_settings(browser, tmp_path):
    runs = {f"v{index}": many(20, failing=index) for index in range(3)}
    show(
        browser,
        render_history(History.of(runs), "history", {"v2": brief(gate(runs["v2"]), Context())}),
        tmp_path / "history.html",
    )
    assert "FAILED at v2" in browser.find_element("class name", "lead").text
    assert_fits(browser)
