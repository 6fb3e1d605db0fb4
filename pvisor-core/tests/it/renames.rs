//! Renames on an overlay, which the host has a hand in.

use std::process::Command;

use crate::fixture::{Site, works};

#[tokio::test]
async fn signals_do_not_fail_a_rename() {
    let site = Site::new();
    (0..50).for_each(|number| drop(site.write(&format!("workspace/folder{number}/file"), "")));
    site.write(
        "workspace/main.c",
        r#"#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
static void ignore(int signal) {}
int main() {
    struct sigaction action = { .sa_handler = ignore };
    struct itimerval often = { { 0, 200 }, { 0, 200 } };
    sigaction(SIGALRM, &action, 0);
    setitimer(ITIMER_REAL, &often, 0);
    int failed = 0;
    for (int n = 0; n < 2000; n++) failed += rename("file", "other") || rename("other", "file");
    for (int n = 0; n < 50; n++) {
        char old[20], new[20];
        sprintf(old, "folder%d", n);
        sprintf(new, "moved%d", n);
        failed += rename(old, new) != 0;
    }
    printf("%d %d\n", failed, rename("absent", "other") == -1 && errno == ENOENT);
}"#,
    );
    assert_eq!(works(&site.start().await, "cc main.c && ./a.out && ls moved*/file | wc -l").await, "0 1\n50\n");
}

#[tokio::test]
#[ignore = "needs AddressSanitizer and a static C library"]
async fn sanitized_and_static_programs_rename_a_folder() {
    let site = Site::new();
    site.write("workspace/folder/file", "");
    site.write("workspace/main.c", "#include <stdio.h>\nint main() { return rename(\"folder\", \"moved\"); }");
    for flag in ["-fsanitize=address", "-static"] {
        works(&site.start().await, &format!("cc {flag} main.c && ./a.out && test -f moved/file")).await;
    }
}

/// Runs another test under a filter that refuses `SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV`, as those kernels do.
#[test]
fn a_folder_can_be_renamed_before_linux_5_19() {
    let site = Site::new();
    let source = site.write(
        "old.c",
        r#"#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **words) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_seccomp, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JGE, 32, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = { 6, rules };
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)
        || execv(words[1], words + 1);
}"#,
    );
    assert!(Command::new("cc").arg(source).current_dir(&site.top).status().unwrap().success());
    let mut old = Command::new(site.top.join("a.out"));
    let output =
        old.arg(std::env::current_exe().unwrap()).arg("files::an_existing_folder_can_be_renamed").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}
