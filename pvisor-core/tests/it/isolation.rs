//! What both executors keep out of reach. Python makes the system calls that no shell can.

use std::{
    net::{TcpListener, UdpSocket},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

use pvisor_core::{Attempt, Run, executor::Landlocked, policy::Policy};

use crate::fixture::{Site, fails, marker, sleepers, works};

fn both(site: &Site) -> [Run; 2] {
    [site.run(), site.run().executor(Landlocked::new())]
}

async fn python(attempt: &Attempt, code: &str) -> Result<String, String> {
    let output = attempt.command("python3").args(["-c", code]).output().await.unwrap();
    let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// Asserts that the code gets as far as a system call, which fails.
async fn refused(attempt: &Attempt, code: &str) {
    let error = python(attempt, code).await.expect_err(code);
    assert!(error.contains("[Errno"), "{code}\n{error}");
}

fn on_host(code: &str) {
    assert!(std::process::Command::new("python3").args(["-c", code]).status().unwrap().success(), "{code}");
}

#[tokio::test]
async fn the_hosts_environment_stays_outside_unless_it_is_passed() {
    // Cargo sets it for every test.
    let (site, name) = (Site::new(), "CARGO_MANIFEST_DIR");
    let value = std::env::var(name).unwrap();
    for run in both(&site) {
        let seen =
            works(&run.start().await.unwrap(), "env; cat /proc/[0-9]*/environ 2>/dev/null | tr -cd '[:print:]'").await;
        assert!(seen.contains("PATH=") && !seen.contains(name), "{seen}");
    }
    let attempt = site.run().inherit_env(name).start().await.unwrap();
    assert_eq!(works(&attempt, &format!("printenv {name}")).await.trim(), value);
}

#[tokio::test]
async fn the_hosts_descriptors_stay_outside_unless_they_are_passed() {
    let site = Site::new();
    let file = std::fs::File::open(site.write("secret", "SECRET")).unwrap();
    rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty()).unwrap();
    for run in both(&site) {
        let attempt = run.start().await.unwrap();
        // The fourth is the listing's own.
        assert_eq!(attempt.command("ls").arg("/proc/self/fd").output().await.unwrap().stdout, b"0\n1\n2\n3\n");
        fails(&attempt, "readlink /proc/$PPID/fd/3").await;
        let passed = std::fs::File::open(site.top.join("secret")).unwrap();
        assert_eq!(attempt.command("cat").stdin(passed).output().await.unwrap().stdout, b"SECRET");
    }
}

#[tokio::test]
async fn a_file_passed_for_reading_cannot_be_reopened_for_writing() {
    let site = Site::new();
    let path = site.write("input", "kept");
    for run in both(&site) {
        let attempt = run.start().await.unwrap();
        let mut command = attempt.command("sh");
        command.args(["-c", "echo lost >> /dev/stdin"]).stdin(std::fs::File::open(&path).unwrap());
        assert!(!command.status().await.unwrap().success());
        assert_eq!(site.read("input"), "kept");
        assert_eq!(works(&attempt, "echo own > /dev/stdout").await, "own\n");
    }
}

#[tokio::test]
async fn host_processes_cannot_be_signalled_or_inspected() {
    let (site, marker) = (Site::new(), marker());
    let mut victim = tokio::process::Command::new("sleep").arg(&marker).kill_on_drop(true).spawn().unwrap();
    let pid = victim.id().unwrap();
    for run in both(&site) {
        let attempt = run.start().await.unwrap();
        fails(&attempt, &format!("grep -q {marker} /proc/{pid}/cmdline && kill -9 {pid}")).await;
        fails(&attempt, &format!("grep -q {marker} /proc/{pid}/cmdline && cat /proc/{pid}/environ")).await;
        works(&attempt, "sleep 1000 & cat /proc/$!/environ >/dev/null && kill -9 $!").await;
    }
    assert_eq!(sleepers(&marker), 1);
    victim.kill().await.unwrap();
}

#[tokio::test]
async fn commands_have_no_capabilities_and_cannot_gain_any() {
    let site = Site::new();
    for run in both(&site) {
        let attempt = run.start().await.unwrap();
        let status =
            works(&attempt, "grep -E '^(Cap(Inh|Prm|Eff|Amb)|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2").await;
        assert_eq!(status, format!("{}1\n2\n", "0000000000000000\n".repeat(4)));
        fails(&attempt, "unshare --user true").await;
        works(&attempt, "unshare true").await;
    }
    assert!(std::process::Command::new("unshare").args(["--user", "true"]).status().unwrap().success());
}

#[tokio::test]
#[ignore = "needs Python"]
async fn the_hosts_servers_are_out_of_reach() {
    let site = Site::new();
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let name = marker();
    let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let calls = [
        format!("s = socket(); s.connect(('127.0.0.1', {}))", tcp.local_addr().unwrap().port()),
        format!(
            "s = socket(type=SOCK_DGRAM); s.connect(('127.0.0.1', {})); s.send(b'x'); s.send(b'x')",
            udp.local_addr().unwrap().port()
        ),
        format!("socket(AF_UNIX).connect('\\x00{name}')"),
    ];
    for code in calls.map(|call| format!("from socket import *; {call}")) {
        on_host(&code);
        for run in both(&site) {
            refused(&run.start().await.unwrap(), &code).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs Python"]
async fn sockets_and_fifos_in_a_shown_folder_are_closed_until_it_is_written_through() {
    let site = Site::new();
    let shown = site.write("shown/file", "").parent().unwrap().to_owned();
    let _servers = [&shown, &site.workspace].map(|folder| UnixListener::bind(folder.join("socket")).unwrap());
    let fifo = shown.join("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, 0o600.into()).unwrap();
    let _reader = std::fs::File::options().read(true).write(true).open(&fifo).unwrap();
    let connect = |folder: &std::path::Path| {
        format!("import socket; socket.socket(socket.AF_UNIX).connect('{}/socket')", folder.display())
    };
    let write = format!("import os; os.open('{}', os.O_WRONLY | os.O_NONBLOCK)", fifo.display());

    for run in both(&site) {
        let attempt = run.policy(Policy::new().read(&shown)).start().await.unwrap();
        works(&attempt, &format!("cat {}/file", shown.display())).await;
        for code in [connect(&shown), connect(&site.workspace), write.clone()] {
            refused(&attempt, &code).await;
        }
    }
    let attempt = site.run().policy(Policy::new().write_through(&shown)).start().await.unwrap();
    python(&attempt, &connect(&shown)).await.unwrap();
    python(&attempt, &write).await.unwrap();
}

#[tokio::test]
#[ignore = "needs Python"]
async fn seccomp_closes_keyrings_foreign_socket_families_and_typing_into_a_terminal() {
    let site = Site::new();
    let keyring = format!(
        "import ctypes; c = ctypes.CDLL(None, use_errno=True); c.syscall({}, 0, -1, 1); print(ctypes.get_errno())",
        libc::SYS_keyctl
    );
    for run in both(&site) {
        let attempt = run.start().await.unwrap();
        assert_eq!(python(&attempt, &keyring).await.unwrap(), format!("{}\n", libc::EPERM));
        refused(&attempt, "import socket; socket.socket(socket.AF_VSOCK)").await;
        let ioctl = async |request: &str| {
            let code = format!("import fcntl, termios; fcntl.ioctl(0, termios.{request}, bytes(8))");
            attempt.command("python3").args(["-c", &code]).terminal(24, 80).output().await.unwrap()
        };
        assert!(String::from_utf8_lossy(&ioctl("TIOCSTI").await.stdout).contains("[Errno 1]"));
        assert!(ioctl("TIOCGWINSZ").await.status.success());
    }
}
