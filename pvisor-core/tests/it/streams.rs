use std::{
    fs::{File, Permissions},
    io::{Seek, SeekFrom},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use pvisor_core::{Error, Run, executor::Landlocked};

use crate::fixture::Site;

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

fn runs(site: &Site) -> [Run; 2] {
    [site.run(), site.run().executor(Landlocked::new())]
}

#[tokio::test]
async fn a_file_that_is_stdin_keeps_its_contents_and_mode_and_is_left_where_the_command_stopped() {
    let site = Site::new();
    for (run, size) in runs(&site).into_iter().zip([100, 100]).chain([(site.run(), 17 << 20)]) {
        let contents = format!("skip\nline\n{}", "x".repeat(size));
        let path = site.write("notes", &contents);
        std::fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        let mut file = File::options().read(true).write(true).open(&path).unwrap();
        file.seek(SeekFrom::Start(5)).unwrap();
        let attempt = run.start().await.unwrap();
        let run = async |script: &str, file: &File| {
            let mut command = attempt.command("sh");
            command.args(["-c", script]).stdin(file.try_clone().unwrap()).output().await.unwrap().stdout
        };
        assert_eq!(run("read line; echo $line", &file).await, b"line\n");
        assert_eq!(file.stream_position().unwrap(), 10);
        assert_eq!(run("wc -c", &file).await, format!("{size}\n").as_bytes());
        run("chmod 666 /dev/stdin; truncate -s 0 /dev/stdin; echo x >&0", &file).await;
        assert!(site.read("notes") == contents && mode(&path) == 0o600);
    }
}

#[tokio::test]
async fn a_file_that_is_stdout_is_only_added_to_and_in_order() {
    let site = Site::new();
    for run in runs(&site) {
        let path = site.write("log", "earlier\n");
        std::fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        let open = || File::options().append(true).open(&path).unwrap();
        let script = "chmod 666 /dev/stdout; echo 1 > /dev/stdout; echo 2 >&2; seq 3 100000";
        let attempt = run.start().await.unwrap();
        attempt.command("sh").args(["-c", script]).stdout(open()).stderr(open()).status().await.unwrap();
        let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
        assert!(site.read("log") == format!("earlier\n{numbers}") && mode(&path) == 0o600);
    }
}

#[tokio::test]
async fn a_folder_is_no_stream_and_a_file_that_takes_no_output_is_an_error() {
    let site = Site::new();
    let attempt = site.start().await;
    let error = attempt.command("true").stdout(File::open(&site.top).unwrap()).status().await.unwrap_err();
    assert!(matches!(error, Error::Spawn { .. }), "{error}");
    let full = File::options().write(true).open("/dev/full").unwrap();
    let error = attempt.command("echo").stdout(full).status().await.unwrap_err();
    assert!(error.to_string().contains("a command's stream"), "{error}");
}
