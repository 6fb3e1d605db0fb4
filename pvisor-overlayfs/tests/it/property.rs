//! Random scripts give the same tree directly as staged and applied.

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestRunner},
};
use pvisor_overlayfs::{Backend, Selection, Stage};

use crate::site::{Site, tree};

/// Few names, so that operations meet.
const NAMES: [&[u8]; 6] = [b"a", b"a.b", b"with space", b"new\nline", b"\xff\xfe", b".wh.a"];

/// `$1` and `$2` are paths. None waits for a FIFO, and no link leads upwards.
const OPERATIONS: [&str; 18] = [
    r#"test -p "$1" || echo "$3" > "$1""#,
    r#"test -p "$1" || echo "$3" > "$1""#,
    r#"mkdir -p "${1%/*}"; test -p "$1" || seq "$3" > "$1""#,
    r#"mkdir -p "${1%/*}"; test -p "$1" || printf '\0%s' "$3" > "$1""#,
    r#"test -f "$1" && echo "$3" >> "$1""#,
    r#"test -f "$1" && : > "$1""#,
    r#"touch "$1""#,
    r#"mkdir -p "$1""#,
    r#"rm -rf "$1""#,
    r#"rm -rf "$1"; mkdir "$1""#,
    r#"rm -rf "$1"; echo "$3" > "$1""#,
    r#"mv -T "$1" "$2""#,
    r#"rm -rf "$2"; mv -T "$1" "$2""#,
    r#"test -e "$2" || test -L "$2" || { cp -RT "$1" copy; mv -T copy "$2"; rm -rf copy; }"#,
    r#"ln -sfT "$2" "$1""#,
    r#"chmod 700 "$1""#,
    r#"chmod 775 "$1""#,
    r#"mkfifo "$1""#,
];

#[derive(Clone)]
struct Script(Vec<u8>);

impl std::fmt::Debug for Script {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.0.escape_ascii())
    }
}

impl Script {
    fn text(&self) -> OsString {
        OsString::from_vec([b"set +e\n", &self.0[..], b"true"].concat())
    }
}

fn script() -> impl Strategy<Value = Script> {
    let name = || prop_oneof![select(&NAMES[..2]), select(&NAMES[..])];
    let path = move || prop::collection::vec(name(), 1..=3).prop_map(|names| names.join(&b'/'));
    let line = (select(&OPERATIONS[..]), path(), path(), 1..9u8).prop_map(|(operation, one, other, number)| {
        [b"set -- './", &one[..], b"' './", &other, format!("' {number}; {operation}\n").as_bytes()].concat()
    });
    prop::collection::vec(line, 0..24).prop_map(|lines| Script(lines.concat()))
}

fn check(backend: Backend) {
    let from_env = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (cases, rng_seed) = (from_env("PROPTEST_CASES", 24) as u32, RngSeed::Fixed(from_env("PROPTEST_RNG_SEED", 4)));
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 300,
        ..Config::default()
    });
    let inputs = ([script(), script(), script(), script()], 0..3, any::<u64>());
    let outcome = runner.run(&inputs, |([base, first, detour, second], route, picks)| {
        let site = Site::new(backend);
        site.host(base.text());
        let before = site.tree();
        let expected = tree(&site.direct(Script([&first.0[..], &second.0].concat()).text()));

        let mut live = site.start();
        live.sh(first.text());
        let checkpoint = live.checkpoint();
        if route > 0 {
            live.sh(detour.text());
            live.checkpoint();
        }
        match route {
            1 => live.rewind(checkpoint),
            2 => live = site.fork(&live.finish(), Some(checkpoint)),
            _ => {}
        }
        live.sh(second.text());
        let bundle = live.finish();
        prop_assert_eq!(&site.tree(), &before, "the Run touched the workspace");

        let stage = Stage::open(&bundle).unwrap();
        let listed = stage.review().unwrap().changes;
        prop_assert_eq!(listed.is_empty(), before == expected);
        let mut parts = [Vec::new(), Vec::new()];
        listed
            .into_iter()
            .zip(0..)
            .for_each(|(change, at)| parts[(picks.rotate_right(at) & 1) as usize].push(change.path));
        for part in parts {
            stage.apply(Selection::paths(part)).unwrap();
        }
        prop_assert_eq!(&site.tree(), &expected, "applying what review lists, in parts");
        prop_assert!(stage.review().unwrap().is_empty() && stage.apply(Selection::all()).unwrap().paths.is_empty());
        while stage.undo().is_ok() {}
        prop_assert_eq!(&site.tree(), &before, "undoing");
        stage.apply(Selection::all()).unwrap();
        prop_assert_eq!(&site.tree(), &expected, "applying at once");
        prop_assert!(bundle.verify().unwrap().is_intact());
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn the_overlay_equals_a_direct_run() {
    check(Backend::Overlay);
}

#[test]
fn the_copy_equals_a_direct_run() {
    check(Backend::Copy);
}
