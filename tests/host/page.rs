//! The HTML report in a real browser, at the widths of a laptop and a phone.

use std::{fs, path::Path, process::Command};

use serde_json::json;
use tempfile::NamedTempFile;

use crate::{
    reports::{HOSTILE, LAST_WORD, NIGHT},
    support::*,
};

const STATEMENTS: &str = "#statements ~ table:first-of-type";

fn page_of(recording: &Path) -> NamedTempFile {
    let page = NamedTempFile::with_suffix(".html").unwrap();
    fs::write(&page, run(pgmemtrace(["report", "--format", "html"]).arg(recording))).unwrap();
    page
}

fn assert_fits_and_is_unharmed(browser: &Browser, width: u64) {
    browser.assert(&format!("document.documentElement.scrollWidth <= {width}"));
    browser.assert("document.title.startsWith('pgmemtrace') && document.scripts.length == 1 && !document.querySelector('img, b')");
    assert_eq!(browser.errors(), [] as [Value; 0]);
}

#[test]
fn the_first_screen_has_the_remedy_and_the_chart_can_be_read() {
    let (browser, pages) = (Browser::start(), [page_of(VERSION_1.as_ref()), page_of(&NIGHT.recording)]);
    for ((page, name), screen @ (width, height)) in
        pages.iter().zip(["kill", "night"]).flat_map(|page| [(page, LAPTOP), (page, PHONE)])
    {
        browser.open(page.path(), screen);
        browser.screenshot(&format!("{name}-{width}"));
        browser.assert(&format!("one('#summary dd').getBoundingClientRect().bottom < {height}"));
        browser.assert(&format!("one('#chart').getBoundingClientRect().top < {height}"));
        browser.assert("shown('.times span').length >= 2 && shown('.plot span, .times span').every((label) => label.offsetHeight >= 11)");
        assert!(
            browser.texts("span.limit")[0].contains("limit") && browser.texts(".flag")[0].starts_with('1')
        );
        assert_fits_and_is_unharmed(&browser, width);
    }
}

#[test]
fn a_mouse_gets_from_a_moment_to_its_statement_and_from_a_flag_to_its_post_mortem() {
    let (browser, page) = (Browser::start(), page_of(&NIGHT.recording));
    let report = report(&NIGHT.recording);
    let time = |text: &str| text.parse::<jiff::Timestamp>().unwrap().as_millisecond() as f64;
    let (start, end) = (time(report.text("since")), time(report.text("at")));
    let share = (time(report.statement("invoices").text("ended")) - 200.0 - start) / (end - start);
    for screen @ (width, _) in [LAPTOP, PHONE] {
        browser.open(page.path(), screen);
        browser.click_at(".plot", share);
        browser.screenshot(&format!("moment-{width}"));
        assert!(
            browser.texts("#moment")[0].contains("acme, shop")
                && browser.texts("#moment a")[0].contains("invoices")
        );
        browser.click("#moment a");
        browser.screenshot(&format!("statement-{width}"));
        assert!(browser.texts(".linked")[0].contains("Seq Scan on invoices"));

        browser.click(".flag");
        browser.screenshot(&format!("incident-{width}"));
        assert!(browser.texts("#incident-1")[0].contains(&format!("The victim: {}", NIGHT.victims[0])));

        let peaks = || browser.texts(&format!("{STATEMENTS} td:first-child"));
        let largest_first = peaks();
        browser.click(&format!("{STATEMENTS} + .more"));
        assert!(largest_first.len() == 15 && peaks().len() == report.list("statement_groups").len());
        let smallest = peaks().pop().unwrap();
        (0..2).for_each(|_| browser.click(&format!("{STATEMENTS} th button")));
        assert_eq!((&peaks()[0], peaks().last().unwrap()), (&smallest, &largest_first[0]));
        browser.screenshot(&format!("table-{width}"));

        let depth = browser.evaluate(
            "[...document.querySelectorAll('#flame button')].findLastIndex((frame) => frame.offsetWidth > 5)",
        );
        let frame = format!("#flame button:nth-child({})", depth.as_u64().unwrap() + 1);
        browser.click(&frame);
        browser.assert(&format!("one('{frame}').offsetWidth >= one('#flame').offsetWidth - 1"));
        browser.click("#flame button");
        browser.screenshot(&format!("flame-{width}"));
        browser.assert("!/memcpy|malloc|\\+0x|palloc/.test(one('#flame').textContent)");
        assert_fits_and_is_unharmed(&browser, width);
    }
}

#[test]
fn a_keyboard_does_all_that_and_hostile_text_stays_text() {
    let (browser, page) = (Browser::start(), page_of(&NIGHT.recording));
    for screen @ (width, _) in [LAPTOP, PHONE] {
        browser.open(page.path(), screen);
        browser.tab_to(".plot input");
        let at_peak = browser.texts("#moment");
        browser.press(&[HOME, RIGHT].concat());
        assert!(at_peak[0].contains("The largest backends") && browser.texts("#moment") != at_peak);

        browser.tab_to("#incident-2 .fold > summary");
        browser.press(ENTER);
        assert!(browser.texts("#incident-2")[0].contains(&format!("The victim: {}", NIGHT.victims[1])));

        browser.tab_to("#statements + .controls input");
        browser.press(LAST_WORD);
        assert_eq!(browser.texts(&format!("{STATEMENTS} tbody tr")).len(), 1);
        browser.tab_to(&format!("{STATEMENTS} a"));
        browser.press(ENTER);
        let details = &browser.texts(".linked")[0];
        assert!(
            [LAST_WORD, &HOSTILE[45..], "<b>=x</b>"].iter().all(|text| details.contains(text)),
            "{details}"
        );

        browser.tab_to("#flame button");
        browser.press(&[DOWN, DOWN, DOWN, ENTER].concat());
        browser.assert("/ [kM]B, .*%/.test(one('#flame').previousSibling.innerText) && document.activeElement != one('#flame button')");
        browser.press(ESCAPE);
        browser.assert("!document.querySelector('#flame button[hidden]')");
        assert_fits_and_is_unharmed(&browser, width);
    }
}

#[test]
fn it_can_be_read_without_scripts_and_on_paper() {
    let (browser, page) = (Browser::start(), page_of(&NIGHT.recording));
    browser.open(page.path(), LAPTOP);
    let paper = run(Command::new("pdftotext").arg(browser.print_on_a4("night")).arg("-"));
    for words in [
        "Do first",
        "PGTBL",
        "TOP CONTEXT",
        "QUERY ID",
        "small_0",
        "The victim",
        "Seq Scan on orders",
        "every byte counts once",
    ] {
        assert!(paper.split_whitespace().collect::<Vec<_>>().join(" ").contains(words), "{words}: {paper}");
    }

    browser.devtools("Emulation.setScriptExecutionDisabled", json!({ "value": true }));
    browser.open(page.path(), LAPTOP);
    browser.assert("!one('.controls') && shown('#chart path').length > 2");
    assert!(browser.texts(&format!("{STATEMENTS} tbody tr")).len() > 20);
    browser.click(&format!("{STATEMENTS} a"));
    assert!(browser.texts(".linked")[0].contains("Hash Join"));
}
