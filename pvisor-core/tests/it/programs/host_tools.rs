//! The user's certificate authorities and Pythons inside a Run.

use std::os::unix::fs::symlink;

use pvisor_core::{Run, executor::Landlocked};

use crate::fixture::{Site, fails, works};

fn run_of(site: &Site, paths: &[(&str, &str)]) -> Run {
    let paths = paths.iter().chain(&[("HOME", "home")]).map(|(name, path)| (*name, site.top.join(path)));
    site.run().toolchains_of(paths.chain([("PATH", "/usr/bin:/bin".into())]))
}

#[tokio::test]
async fn authorities_come_along_without_the_keys_that_are_kept_with_them() {
    let site = Site::new();
    let made = rcgen::generate_simple_self_signed(["company.test".to_owned()]).unwrap();
    let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    site.write("pki/key.pem", &key);
    let both = site.write("pki/both.pem", &format!("\u{feff}{certificate}a note\n{key}").replace('\n', "\r\n"));
    site.write("home/my certs/ca.pem", &format!("{key}{certificate}"));
    symlink("both.pem", site.top.join("pki/0a1b2c3d.0")).unwrap();
    site.write("home/.npmrc", "//registry.test/:_authToken=PRIVATE\ncafile=~/my certs/ca.pem\n");
    site.write("home/.config/pip/pip.conf", &format!("[global]\r\ncert = {}\r\n", both.display()));
    site.write("home/.cargo/config.toml", &format!("[http]\ncainfo = {both:?} # ours\n"));
    site.write("home/.gitconfig", "[http \"https://company.test\"]\nsslCAInfo = ~/my certs/ca.pem\n");
    let variables =
        [("NODE_EXTRA_CA_CERTS", "pki/both.pem"), ("SSL_CERT_FILE", "pki/key.pem"), ("AWS_CA_BUNDLE", "gone")];
    for run in [run_of(&site, &variables), run_of(&site, &variables).executor(Landlocked::new())] {
        let attempt = run.start().await.unwrap();
        let files = r#"cat "$NODE_EXTRA_CA_CERTS" "$NPM_CONFIG_CAFILE" "$PIP_CERT" "$CARGO_HTTP_CAINFO" \
            "$(git config --type=path --get-urlmatch http.sslCAInfo https://company.test)""#;
        assert_eq!(works(&attempt, files).await, certificate.repeat(5));
        assert_eq!(works(&attempt, "echo $SSL_CERT_FILE $AWS_CA_BUNDLE").await, "\n");
        fails(&attempt, &format!("grep -rs PRIVATE ~ {}", site.top.join("pki").display())).await;
    }
    let attempt = run_of(&site, &[("SSL_CERT_DIR", "pki"), variables[0]]).start().await.unwrap();
    let listed = works(&attempt, "cd $SSL_CERT_DIR; ls; cat 0a1b2c3d.0 $NODE_EXTRA_CA_CERTS").await;
    assert_eq!(listed, format!("0a1b2c3d.0\nboth.pem\n{certificate}{certificate}"));
}

/// Makes a `.venv` from a stand-in for Python in `prefix`.
fn venv(site: &Site, prefix: &str) {
    let python = site.write(&format!("{prefix}/bin/python3.12"), "#!/bin/sh\necho ran");
    rustix::fs::chmod(&python, 0o755.into()).unwrap();
    symlink("python3.12", python.with_file_name("python")).unwrap();
    site.write("workspace/.venv/pyvenv.cfg", &format!("home = {}\n", python.parent().unwrap().display()));
    symlink(python.with_file_name("python"), site.workspace.join(".venv/python")).unwrap();
}

#[tokio::test]
async fn a_venv_runs_on_a_managed_python_that_is_not_on_the_path() {
    let stores = [
        ".local/share/uv/python",
        ".pyenv/versions",
        ".local/share/mise/installs/python",
        ".local/share/pypoetry/python",
        "../moved",
    ];
    for store in stores {
        let site = Site::new();
        site.write(&format!("home/{store}/3.12.1/lib/os.py"), "");
        symlink(site.top.join(format!("home/{store}/3.12.1")), site.top.join(format!("home/{store}/3.12"))).unwrap();
        venv(&site, &format!("home/{store}/3.12"));
        let attempt = run_of(&site, &[("UV_PYTHON_INSTALL_DIR", "moved")]).start().await.unwrap();
        assert_eq!(works(&attempt, ".venv/python").await, "ran\n");
    }
}

#[tokio::test]
async fn a_venv_shows_only_the_bare_python_of_a_listed_conda_environment() {
    let site = Site::new();
    venv(&site, "conda");
    for file in ["conda-meta/state", "lib/python3.12/site-packages/private.py", "lib/python3.12/os.py", "pyvenv.cfg"] {
        site.write(&format!("conda/{file}"), "");
    }
    site.write("home/.conda/environments.txt", "/elsewhere\n");
    fails(&run_of(&site, &[]).start().await.unwrap(), "ls ../conda").await;
    site.write("home/.conda/environments.txt", &format!("/elsewhere\n{}\n", site.top.join("conda").display()));
    let seen = works(&run_of(&site, &[]).start().await.unwrap(), ".venv/python; cd ../conda; find * -type f").await;
    assert_eq!(seen, "ran\nbin/python3.12\nlib/python3.12/os.py\n");
}
