//! Shows what a Run changed, and applies it or drops it.

use std::{
    fs::File,
    io::{self, BufReader},
    path::PathBuf,
    process::ExitCode,
};

use bundle::{BundleCodec, archive::TarZstd};
use clap::{Parser, Subcommand};
use examples::{Result, message, print, print_json, write_file};
use pvisor_core::Run;
use pvisor_overlayfs::{Error, Selection, Stage};
use tokio::runtime::Runtime;

/// Shows what a Run changed, and applies it or drops it. Exits with 3 on a conflict.
#[derive(Parser)]
#[command(name = "review")]
struct Arguments {
    /// The Run Bundle, or for `import`, its archive.
    bundle: PathBuf,
    /// Print the review as JSON.
    #[arg(long, group = "view")]
    json: bool,
    /// Print a patch for `git apply`.
    #[arg(long, group = "view")]
    patch: bool,
    /// Write the review as one HTML page.
    #[arg(long, group = "view", value_name = "FILE")]
    html: Option<PathBuf>,
    /// Work on this checkout, not on the Run's own workspace. Repeat it for further roots.
    #[arg(long, global = true, value_name = "DIR")]
    workspace: Vec<PathBuf>,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Write the changes to the workspace: all of them, or none.
    Apply {
        /// Merge text that has also changed in the workspace.
        #[arg(long)]
        merge: bool,
        /// Also apply flagged changes that are not named: hooks, the settings of git, agents and editors, setuid
        /// files, links that leave.
        #[arg(long)]
        flagged: bool,
        /// Leave this path or glob out. Repeat it for several.
        #[arg(long, value_name = "PATH")]
        except: Vec<PathBuf>,
        /// Ask the governor at this URL first, with the token in PVISOR_GOVERNOR_TOKEN. A governed Run needs it.
        #[arg(long, value_name = "URL")]
        governor: Option<String>,
        /// Only these paths or globs, relative to the workspace.
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Throw away what is not applied, for good.
    Drop,
    /// Take the last apply back.
    Undo,
    /// Check that the Bundle is as it was sealed.
    Verify,
    /// List the checkpoints, and what the stage takes on disk.
    Checkpoints,
    /// Write the Bundle as one archive.
    Export { file: PathBuf },
    /// Unpack an archive as a Bundle in a new folder.
    Import {
        folder: PathBuf,
        /// Refuse an archive that holds more than this.
        #[arg(long, default_value_t = 16 << 30)]
        max_bytes: u64,
    },
}

fn main() -> ExitCode {
    let result = review(Arguments::parse()).or_else(|error| match error.downcast_ref() {
        Some(Error::Conflicts(_)) => {
            message(format_args!("conflict: {error}"));
            Ok(3)
        }
        Some(Error::Write { cause, .. }) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(0),
        _ => Err(error),
    });
    examples::exit(result, 1)
}

fn review(arguments: Arguments) -> Result<u8> {
    let has_view = arguments.json || arguments.patch || arguments.html.is_some();
    if has_view && arguments.action.is_some() {
        return Err("--json, --patch and --html show a review, and go with no other action".into());
    }
    if let Some(Action::Import { folder, max_bytes }) = &arguments.action {
        let archive =
            File::open(&arguments.bundle).map_err(|cause| format!("{}: {cause}", arguments.bundle.display()))?;
        let bundle = TarZstd::new().import(BufReader::new(archive), folder, *max_bytes)?;
        message(format_args!("imported Run {}; name its checkout with --workspace", bundle.run_id()));
        return Ok(0);
    }
    if let Some(Action::Drop) = arguments.action {
        Stage::discard(&arguments.bundle)?;
        message("dropped");
        return Ok(0);
    }
    let bundle = Run::recover(&arguments.bundle)?;
    let open = || {
        let stage = Stage::open_at(&bundle, &arguments.workspace)?;
        stage.recovery().into_iter().for_each(message);
        Ok::<_, Error>(stage)
    };
    match &arguments.action {
        None if arguments.json => print(open()?.review()?.to_json() + "\n")?,
        None if arguments.patch => open()?.write_patch(io::stdout().lock())?,
        None => match &arguments.html {
            Some(file) => write_file(file, |out| Ok(open()?.write_html(out)?))?,
            None => print(open()?.review()?)?,
        },
        Some(Action::Apply { merge, flagged, except, governor, paths }) => {
            let selection = if paths.is_empty() { Selection::all() } else { Selection::paths(paths) };
            let (stage, selection) = (open()?, selection.except(except).merge(*merge).include_flagged(*flagged));
            print(match governor.as_deref().map(examples::governor).transpose()? {
                Some(governor) => Runtime::new()?.block_on(stage.apply_governed(selection, governor))?,
                None => stage.apply(selection)?,
            })?;
        }
        Some(Action::Undo) => print(open()?.undo()?)?,
        Some(Action::Verify) => {
            let verification = bundle.verify()?;
            print(&verification)?;
            return Ok(u8::from(!verification.is_intact()));
        }
        Some(Action::Checkpoints) => {
            let stage = open()?;
            let listed = serde_json::json!({ "checkpoints": stage.checkpoints()?, "usage": stage.disk_usage()? });
            print_json(&listed)?;
        }
        Some(Action::Export { file }) => {
            // Opening gathers the stage of an Attempt whose host died.
            open()
                .map(drop)
                .or_else(|error| if matches!(error, Error::NoStage { .. }) { Ok(()) } else { Err(error) })?;
            write_file(file, |out| Ok(TarZstd::new().export(&bundle, out)?))?;
        }
        Some(Action::Import { .. } | Action::Drop) => {}
    }
    Ok(0)
}
