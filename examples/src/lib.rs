//! What the example programs share.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

/// The result of anything that an example does.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Writes a result to stdout. A reader that has gone away, as `head` does, is no error.
pub fn print(text: impl Display) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Writes a line to stderr, whether or not anyone reads it.
pub fn message(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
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
