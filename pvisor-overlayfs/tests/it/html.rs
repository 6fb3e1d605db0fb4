use bundle::Identity;
use pvisor_overlayfs::{Backend, Stage};

use crate::{
    review::{bundle_with, connection, with_external_actions},
    site::Site,
};

fn page(stage: &Stage) -> String {
    let mut page = Vec::new();
    stage.write_html(&mut page).unwrap();
    String::from_utf8(page).unwrap()
}

#[test]
fn the_page_shows_diffs_flags_and_evidence_and_markup_stays_text() {
    let site = Site::new(Backend::Copy);
    site.host("echo old > f");
    let live = site.start();
    live.call(
        Some("<i>call"),
        "printf '<script>alert(1)</script>\\033[2J\\n' > f; touch '<img src=x>'; ln -s '/<b>' out; seq 3000 > long",
    );
    let page = page(&live.stage());
    for text in
        ["<td>-old</td>", "script&#62;alert(1)", "\\x1b[2J", "FLAGGED: the link leaves", "enforced", "1001 more lines"]
    {
        assert!(page.contains(text), "{text}");
    }
    for markup in ["<script", "<img", "<i>", "<b>", "\u{1b}", "http://", "https://", "<link", "url("] {
        assert!(!page.contains(markup), "{markup}");
    }
}

#[test]
fn the_page_shows_connections_and_the_task_as_text() {
    let site = Site::new(Backend::Copy);
    let bundle = bundle_with(&site, Identity::new().task("</title><u>"), |recorder| {
        recorder.record(&connection("<u>.test", false)).unwrap();
    });
    let page = page(&Stage::open(&bundle).unwrap());
    assert!(page.contains("&#60;u&#62;.test:443") && page.contains(">denied<") && !page.contains("<u>"));
}

#[test]
fn the_page_lists_external_actions_as_text() {
    let site = Site::new(Backend::Copy);
    let page = page(&with_external_actions(&site));
    assert!(page.contains(">performed</span>") && page.contains(">unknown</span>") && page.contains("&#60;b&#62;"));
    assert!(!page.contains("<b>") && !page.contains('\u{1b}'));
}

#[test]
fn a_denied_tool_call_is_named_in_every_form_of_the_review() {
    use bundle::{Dimension, Effect, EffectState};

    let site = Site::new(Backend::Copy);
    let bundle = bundle_with(&site, Identity::new(), |recorder| {
        let mut denied = Effect::new(Dimension::Model, "tool_call", "Bash", EffectState::Denied).with("rule", "no-rm");
        denied.tool_call_id = Some("call_1".into());
        recorder.record(&denied).unwrap();
        recorder.record(&Effect::new(Dimension::Model, "generate", "m", EffectState::Performed)).unwrap();
    });
    let stage = Stage::open(&bundle).unwrap();
    let review = stage.review().unwrap();
    assert!(review.to_string().ends_with("\ntool calls:\n  denied     Bash (call_1)  rule: no-rm\n"), "{review}");
    assert!(review.to_json().contains("no-rm") && page(&stage).contains("rule: no-rm"));
}
