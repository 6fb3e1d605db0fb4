//! What the example programs share.

pub mod history;
pub mod shell;
mod trajectory;

use std::{
    env,
    fmt::Display,
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
    process::ExitCode,
};

use pvisor_gateway::{BoxError, HttpUpstream, governance::RemoteGovernor};

pub use trajectory::original;

/// The result of anything that an example does.
pub type Result<T = (), E = BoxError> = std::result::Result<T, E>;

/// The model server at `url`, with the key in `PVISOR_UPSTREAM_KEY` if that is set.
pub fn upstream(url: &str) -> Result<HttpUpstream> {
    let upstream = trusting(url, HttpUpstream::new(url)?, HttpUpstream::trust);
    Ok(match env::var("PVISOR_UPSTREAM_KEY") {
        Ok(key) if !key.is_empty() => upstream.key(key),
        _ => upstream,
    })
}

/// The governance routes at `url`, with the runner's token in `PVISOR_GOVERNOR_TOKEN`.
pub fn governor(url: &str) -> Result<RemoteGovernor> {
    let token = env::var("PVISOR_GOVERNOR_TOKEN").map_err(|cause| format!("PVISOR_GOVERNOR_TOKEN: {cause}"))?;
    Ok(trusting(url, RemoteGovernor::new(url, token)?, RemoteGovernor::trust))
}

/// Makes a client trust the authorities that the user's own tools do. Like them, it passes over one that it cannot use.
fn trusting<C: Clone, E>(url: &str, client: C, trust: impl Fn(C, &[u8]) -> Result<C, E>) -> C {
    let authorities = if url.starts_with("http:") { Vec::new() } else { pvisor_core::host_certificates() };
    authorities.iter().fold(client, |client, pem| trust(client.clone(), pem).unwrap_or(client))
}

/// Writes a result to stdout, with escapes for what could steer a terminal. A reader that has gone away, as `head` does, is no error.
pub fn print(text: impl Display) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bundle::text::lines(text.to_string()).as_bytes()).and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Prints JSON, with JSON's own escapes.
pub fn print_json(value: &serde_json::Value) -> io::Result<()> {
    print(bundle::text::json(&format!("{value:#}\n")))
}

/// Writes a line to stderr with the same escapes, whether or not anyone reads it.
pub fn message(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", bundle::text::lines(text.to_string()));
}

/// Turns a program's result into its exit status, with `failure` and a message for an error.
pub fn exit(result: Result<u8>, failure: u8) -> ExitCode {
    ExitCode::from(result.unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return 0;
        }
        message(format_args!("error: {error}"));
        failure
    }))
}

/// Writes a private file, which takes its name only when it is whole.
pub fn write_file(path: &Path, write: impl FnOnce(BufWriter<&File>) -> Result) -> Result {
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return write(BufWriter::new(&File::create(path)?));
    }
    let path = std::path::absolute(path)?;
    let scratch = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path));
    let scratch = scratch.map_err(|cause| format!("creating {} failed: {}", path.display(), cause.kind()))?;
    write(BufWriter::new(scratch.as_file()))?;
    Ok(scratch.persist(path).map(drop)?)
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
