use pvisor_overlayfs::{Drift, Stage};

on_both_backends! {
    fn drift_names_what_is_not_as_the_attempt_found_it(site) {
        site.host("mkdir d; echo a > d/a; echo b > b; git init -q; git add .; git commit -qm first");
        let bundle = site.run("echo staged > b");
        let stage = Stage::open(&bundle).unwrap();
        site.host("git status");
        assert_eq!(stage.drift(&site.workspace).unwrap(), []);
        let drift = stage.drift(site.direct("true")).unwrap();
        assert!(matches!(&drift[..], [Drift::Elsewhere { path, .. }] if *path == site.workspace), "{drift:?}");
        let fork = site.fork(&bundle, None).stage();
        assert_eq!(fork.drift(&site.workspace).unwrap(), [Drift::Forked]);
        fork.clone().drop().unwrap();
        assert_eq!(fork.drift(&site.workspace).unwrap(), [Drift::Forked], "also once its log is gone");
        site.host("rm d/a; echo other > b");
        let drift = stage.drift(&site.workspace).unwrap();
        assert!(matches!(&drift[..], [Drift::Changed { paths, .. }] if *paths == ["b", "d"].map(std::path::PathBuf::from)), "{drift:?}");
        assert!(stage.drift(site.top.join("absent")).is_err());
    }
}
