//! The changes as a patch for `git apply`.

use std::{
    io::{self, BufWriter, Read, Write},
    path::Path,
};

use flate2::{Compression, read::ZlibEncoder};
use pvisor_core::driver::git_setting;
use sha2::Digest;

use super::{
    Sources,
    diff::{self, Texts},
    outline::Row,
};
use crate::{
    ConflictKind, Error, Result, Stage,
    contents::{self, TEXT_LIMIT},
    error::During,
    git::{
        self, Place,
        worktree::{self, Checkout},
    },
    history::Base,
    node::{Blob, Node},
    printable,
    survey::Item,
};

/// One side of a file's patch.
#[derive(Clone, Copy)]
struct Side<'a> {
    item: &'a Item,
    node: &'a Node,
    /// As git has it.
    mode: u32,
}

impl<'a> Side<'a> {
    /// Git knows only files and links.
    fn of(item: &'a Item, node: Option<&'a Node>) -> Option<Self> {
        let mode = match node? {
            Node::File { mode, .. } => 0o100_644 | if mode & 0o100 == 0 { 0 } else { 0o111 },
            Node::Link { .. } => 0o120_000,
            _ => return None,
        };
        Some(Self { item, node: node?, mode })
    }

    fn blob(self) -> Blob {
        if let Node::Link { target } = self.node {
            Blob::of(&target.0)
        } else {
            self.node.blob().unwrap_or(Blob::of(b""))
        }
    }
}

struct Patch<'a, 's, W> {
    out: W,
    sources: &'a mut Sources<'s>,
    /// Whether the workspace's repository names its objects by SHA-256.
    is_sha256: bool,
}

impl Stage {
    /// Writes what is left to apply as a patch that `git apply` accepts, in bounded memory.
    ///
    /// What a patch cannot or should not carry is there as `#` comments: flagged changes, lost bases, other roots,
    /// git's own files and ignored output. Text with control characters is written in git's binary form,
    /// after a comment with its escaped diff, so the patch is safe to print.
    ///
    /// # Errors
    /// [`Error::Write`] if `out` fails, and those of [`review`](Self::review).
    pub fn write_patch(&self, out: impl Write) -> Result<()> {
        self.look(|outline, ignored, sources| {
            let checkout = self.workspace(0).ok().and_then(|workspace| Checkout::around(&workspace));
            let config = checkout.and_then(|checkout| worktree::read(&checkout.common, "config", TEXT_LIMIT));
            let format = config.and_then(|config| git_setting(&config, "extensions", "objectformat"));
            let mut patch =
                Patch { out: BufWriter::new(out), sources, is_sha256: format.is_some_and(|it| it == b"sha256") };
            for top in outline.repositories.keys() {
                let repository = crate::Repository::of(top, outline, patch.sources)?;
                patch.line(format_args!("# Not in this patch: {repository}"))?;
                repository
                    .committed
                    .iter()
                    .try_for_each(|file| patch.line(format_args!("# Not in this patch: {file}")))?;
            }
            ignored.iter().try_for_each(|ignored| patch.line(format_args!("# Not in this patch: {ignored}")))?;
            outline.rows.iter().try_for_each(|row| patch.row(row))?;
            patch.out.flush().map_err(Error::write)
        })
    }
}

impl<W: Write> Patch<'_, '_, W> {
    fn line(&mut self, line: impl std::fmt::Display) -> Result<()> {
        writeln!(self.out, "{line}").map_err(Error::write)
    }

    fn row(&mut self, row: &Row<'_>) -> Result<()> {
        let setup = &self.sources.stage.setup;
        let (old, new) = (Side::of(row.old(), row.old().before()), Side::of(row.item, row.item.after.as_ref()));
        let name = printable::path(setup.shown(&row.item.key));
        let reason = match row.item.flag {
            Some(flag) => Some(flag.to_string()),
            None if Place::of(setup, &row.item.key).is_some() => Some("it is one of git's own files".to_owned()),
            // Its old side would be the host's edit, which the patch would then take out.
            None if [row.item, row.old()].iter().any(|item| item.base == Base::Lost && item.now.is_some()) => {
                Some(format!("CONFLICT: {}", ConflictKind::BaseLost))
            }
            None if row.item.key.root != 0 => Some("it is outside the workspace".to_owned()),
            None if old.iter().chain(&new).any(|side| side.node.is_sparse()) => {
                Some("a patch would spell out the holes of a sparse file".to_owned())
            }
            None if old.is_none() && new.is_none() => Some("a patch holds only files and links".to_owned()),
            None => None,
        };
        if let Some(reason) = reason {
            self.line(format_args!("# Not in this patch: {} {name} ({reason})", row.kind()))?;
            return self.preview(row);
        }
        if let Some(conflict) = row.conflict() {
            self.line(format_args!("# CONFLICT in {name}: {conflict}"))?;
        }
        match (old, new) {
            (Some(old), Some(new)) if (old.mode ^ new.mode) & 0o170_000 != 0 => {
                self.file(row, Some(old), None)?;
                self.file(row, None, Some(new))
            }
            (Some(old), Some(new)) if row.from.is_none() && (old.mode, old.blob()) == (new.mode, new.blob()) => {
                self.line(format_args!("# Not in this patch: the mode of {name} (git knows only the executable bit)"))
            }
            _ => self.file(row, old, new),
        }
    }

    /// The row's diff as comments.
    fn preview(&mut self, row: &Row<'_>) -> Result<()> {
        if let Some(Node::Link { target }) = &row.item.after {
            self.line(format_args!("# -> {}", printable::path(target.as_path())))?;
        }
        let Texts::Text { old, new } = Texts::of(row, self.sources)? else { return Ok(()) };
        for hunk in diff::hunks(&old, &new) {
            self.line(format_args!("# {}", hunk.header()))?;
            hunk.lines
                .iter()
                .try_for_each(|(sign, line)| self.line(format_args!("# {sign}{}", diff::printable(line))))?;
        }
        Ok(())
    }

    fn file(&mut self, row: &Row<'_>, old: Option<Side<'_>>, new: Option<Side<'_>>) -> Result<()> {
        let (from, to) = (row.old().key.path.as_path(), row.item.key.path.as_path());
        let [old_text, new_text] = [old, new].map(|side| match side {
            Some(side) => self.sources.read(&side.item.key, Some(side.node), TEXT_LIMIT),
            None => Ok(Some(Vec::new())),
        });
        let texts = old_text?.zip(new_text?).filter(|(old, new)| contents::is_text(old) && contents::is_text(new));
        let hunks = texts.as_ref().map(|(old, new)| diff::hunks(old, new));
        let is_safe = hunks.iter().flatten().flat_map(|hunk| &hunk.lines).all(|(_, line)| is_safe(line));
        if !is_safe {
            self.line(format_args!("# {} has control characters or is not UTF-8. With escapes:", printable::path(to)))?;
            self.preview(row)?;
        }
        self.line(format_args!("diff --git {} {}", quote("a/", from), quote("b/", to)))?;
        match (old, new) {
            (None, Some(new)) => self.line(format_args!("new file mode {:o}", new.mode))?,
            (Some(old), None) => self.line(format_args!("deleted file mode {:o}", old.mode))?,
            (Some(old), Some(new)) if old.mode != new.mode => {
                self.line(format_args!("old mode {:o}\nnew mode {:o}", old.mode, new.mode))?;
            }
            _ => {}
        }
        if from != to {
            self.line(format_args!("rename from {}\nrename to {}", quote("", from), quote("", to)))?;
        }
        let name = |side: Option<Side<'_>>, prefix, path| {
            // A tab ends a name that has spaces.
            let end = |name: String| if name.contains(' ') && !name.starts_with('"') { name + "\t" } else { name };
            side.map_or("/dev/null".to_owned(), |_| end(quote(prefix, path)))
        };
        match hunks.filter(|_| is_safe) {
            _ if old.map(Side::blob) == new.map(Side::blob) => Ok(()),
            Some(hunks) if hunks.is_empty() => Ok(()),
            Some(hunks) => {
                self.line(format_args!("--- {}\n+++ {}", name(old, "a/", from), name(new, "b/", to)))?;
                hunks.iter().try_for_each(|hunk| write_hunk(&mut self.out, hunk)).map_err(Error::write)
            }
            None => match (self.object_name(old)?, self.object_name(new)?) {
                (Some(old_name), Some(new_name)) => {
                    self.line(format_args!("index {old_name}..{new_name}\nGIT binary patch"))?;
                    self.literal(new)
                }
                _ => {
                    self.line(format_args!("Binary files {} and {} differ", name(old, "a/", from), name(new, "b/", to)))
                }
            },
        }
    }

    fn stream(&mut self, side: Side<'_>) -> Result<Option<Box<dyn Read>>> {
        match side.node {
            Node::Link { target } => Ok(Some(Box::new(io::Cursor::new(target.0.clone())))),
            _ => self.sources.stream(side.item, side.blob()),
        }
    }

    /// Git checks both sides of a binary patch by their names, in the repository's own hash.
    fn object_name(&mut self, side: Option<Side<'_>>) -> Result<Option<String>> {
        struct Naming<R, F>(R, F);
        impl<R: Read, F: FnMut(&[u8])> Read for Naming<R, F> {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                self.0.read(buffer).inspect(|&length| self.1(&buffer[..length]))
            }
        }
        let is_sha256 = self.is_sha256;
        let Some(side) = side else { return Ok(Some("0".repeat(if is_sha256 { 64 } else { 40 }))) };
        let Some(reader) = self.stream(side)? else { return Ok(None) };
        let (mut sha1, mut sha256) = (sha1_smol::Sha1::new(), sha2::Sha256::new());
        let mut update = |bytes: &[u8]| if is_sha256 { sha256.update(bytes) } else { sha1.update(bytes) };
        update(format!("blob {}\0", side.blob().size).as_bytes());
        let path = self.sources.stage.setup.shown(&side.item.key);
        if contents::hash(Naming(reader, update)).during("reading", || &path)? != side.blob() {
            return Err(Error::damaged(path, "its contents do not match their digest"));
        }
        Ok(Some(if is_sha256 { git::hex(&sha256.finalize()) } else { sha1.digest().to_string() }))
    }

    fn literal(&mut self, side: Option<Side<'_>>) -> Result<()> {
        const DIGITS: &[u8; 85] =
            b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
        self.line(format_args!("literal {}", side.map_or(0, |side| side.blob().size)))?;
        let path = side.map(|side| self.sources.stage.setup.shown(&side.item.key)).unwrap_or_default();
        let reader = side.map(|side| self.stream(side)).transpose()?.flatten().unwrap_or_else(|| Box::new(io::empty()));
        let mut deflated = io::BufReader::new(ZlibEncoder::new(reader, Compression::fast()));
        let (mut bytes, mut line) = (Vec::new(), Vec::new());
        while (&mut deflated).take(52).read_to_end(&mut bytes).during("reading", || &path)? > 0 {
            // The length is a letter: `A` is 1, and `z` is 52.
            line.push(DIGITS[9 + bytes.len()]);
            bytes.resize(bytes.len().next_multiple_of(4), 0);
            for word in bytes.as_chunks().0 {
                line.extend(
                    [4, 3, 2, 1, 0].map(|place| DIGITS[(u32::from_be_bytes(*word) / 85u32.pow(place) % 85) as usize]),
                );
            }
            line.push(b'\n');
            self.out.write_all(&line).map_err(Error::write)?;
            bytes.clear();
            line.clear();
        }
        self.line("")
    }
}

fn write_hunk(out: &mut impl Write, hunk: &diff::Hunk<'_>) -> io::Result<()> {
    writeln!(out, "{}", hunk.header())?;
    for (sign, line) in &hunk.lines {
        write!(out, "{sign}")?;
        out.write_all(line)?;
        if !line.ends_with(b"\n") {
            out.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}

fn is_safe(line: &[u8]) -> bool {
    let line = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line);
    std::str::from_utf8(line)
        .is_ok_and(|line| !line.contains(|character| character != '\t' && printable::is_unsafe(character)))
}

/// A name as git writes it: in quotes and with octal escapes, unless it is plain ASCII.
fn quote(prefix: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_encoded_bytes();
    let plain = |byte: &u8| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\');
    let escaped =
        bytes.iter().map(|byte| if plain(byte) { char::from(*byte).to_string() } else { format!("\\{byte:03o}") });
    let name = format!("{prefix}{}", escaped.collect::<String>());
    if bytes.iter().all(plain) && bytes.trim_ascii() == bytes { name } else { format!("\"{name}\"") }
}
