//! Compiles the boundary's init and its preloaded library, which the library embeds.

use std::{env, ffi::OsString, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=init");
    let (os, arch) = (env::var("CARGO_CFG_TARGET_OS")?, env::var("CARGO_CFG_TARGET_ARCH")?);
    if os != "linux" || !["x86_64", "aarch64"].contains(&arch.as_str()) {
        return Err(format!("pvisor-core needs Linux on x86_64 or aarch64, and the target is {os} on {arch}").into());
    }

    compile("init/main.rs", "init", &["-Crelocation-model=static", "-Clink-args=-static"])?;
    compile(
        "init/preload.rs",
        "preload",
        &["--crate-type=cdylib", "-Ctarget-feature=-crt-static", "-Clink-args=-Wl,-Bsymbolic"],
    )
}

/// Compiles a program that uses neither `std` nor a C library, as the file `name` of the output folder.
fn compile(source: &str, name: &str, options: &[&str]) -> Result<(), Box<dyn std::error::Error>> {
    let rustc = env::var_os("RUSTC").ok_or("Cargo did not set RUSTC")?;
    // Under `cargo clippy` the wrapper is the linter, which then covers the init too.
    let mut command = match env::var_os("RUSTC_WORKSPACE_WRAPPER").filter(|wrapper| !wrapper.is_empty()) {
        Some(wrapper) => {
            let mut command = Command::new(&wrapper);
            command.arg(rustc);
            if wrapper.to_string_lossy().contains("clippy-driver") {
                command.arg("-Wclippy::undocumented_unsafe_blocks");
            }
            command
        }
        None => Command::new(rustc),
    };
    command
        .args([source, &format!("--crate-name=pvisor_{name}"), "--edition=2024", "--target"])
        .arg(env::var("TARGET")?);
    for option in ["panic=abort", "opt-level=s", "lto", "strip=symbols"] {
        command.args(["-C", option]);
    }
    command.args(["-C", "link-args=-nostartfiles -nostdlib"]).args(options);
    if env::var("CARGO_CFG_TARGET_ENV")? == "musl" {
        command.args(["-C", "link-self-contained=no"]);
    }
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        let mut option = OsString::from("linker=");
        option.push(linker);
        command.arg("-C").arg(option);
    }
    let output = command.arg("-o").arg(PathBuf::from(env::var("OUT_DIR")?).join(name)).output()?;
    if !output.status.success() {
        eprintln!("{}", String::from_utf8_lossy(&output.stderr));
        return Err(format!("compiling {source} failed").into());
    }
    Ok(())
}
