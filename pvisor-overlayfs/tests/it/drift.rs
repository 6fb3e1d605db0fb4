use pvisor_overlayfs::{Drift, Stage};

on_both_backends! {
    fn drift_names_what_is_not_as_the_attempt_found_it(site) {
        site.host("mkdir d; echo a > d/a; echo b > b; git init -q; git add .; git commit -qm first");
        let bundle = site.run("echo staged > b");
        let stage = Stage::open(&bundle).unwrap();
        site.host("git status");
        assert_eq!(stage.drift(&site.workspace).unwrap(), []);
        assert_eq!(stage.drift(site.direct("true")).unwrap(), [Drift::Elsewhere(site.workspace.clone())]);
        assert_eq!(site.fork(&bundle, None).stage().drift(&site.workspace).unwrap(), [Drift::Forked]);
        site.host("rm d/a; echo other > b");
        assert_eq!(stage.drift(&site.workspace).unwrap(), [Drift::Changed(vec!["b".into(), "d".into()])]);
        assert!(stage.drift(site.top.join("absent")).is_err());
    }
}
