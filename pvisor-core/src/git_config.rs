//! Reads and writes the syntax of git's settings files. Git itself is never run on the host.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

use std::ops::Range;

/// One variable of a settings file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Setting {
    /// In lower case.
    pub(crate) section: String,
    pub(crate) subsection: Option<Vec<u8>>,
    /// In lower case.
    pub(crate) key: String,
    /// `None` for a key that stands alone, which means true.
    pub(crate) value: Option<Vec<u8>>,
}

impl Setting {
    /// Sets `section.key`, which is given in lower case.
    pub(crate) fn new(section: &str, key: &str, value: impl Into<Vec<u8>>) -> Self {
        Self { section: section.into(), subsection: None, key: key.into(), value: Some(value.into()) }
    }

    /// From a whole name, such as `filter.lfs.clean`.
    pub(crate) fn named(name: &[u8], value: &[u8]) -> Option<Self> {
        let (first, last) = (name.iter().position(|&byte| byte == b'.')?, name.iter().rposition(|&byte| byte == b'.')?);
        let word = |word: &[u8]| {
            let valid = word.first().is_some_and(u8::is_ascii_alphabetic) && word.iter().copied().all(is_name);
            valid.then(|| String::from_utf8_lossy(word).to_ascii_lowercase())
        };
        let subsection = name.get(first + 1..last).map(<[u8]>::to_vec);
        let setting = Self { subsection, ..Self::new(&word(&name[..first])?, &word(&name[last + 1..])?, value) };
        (!name.contains(&b'\n')).then_some(setting)
    }

    pub(crate) fn is(&self, section: &str, key: &str) -> bool {
        self.subsection.is_none() && self.section.eq_ignore_ascii_case(section) && self.key.eq_ignore_ascii_case(key)
    }

    pub(crate) fn text(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }

    pub(crate) fn is_true(&self) -> bool {
        let is_false = |value: &Vec<u8>| matches!(&*value.to_ascii_lowercase(), b"" | b"0" | b"false" | b"no" | b"off");
        !self.value.as_ref().is_some_and(is_false)
    }
}

/// The last value of `section.key` in the contents of one of git's settings files, without following its includes.
///
/// ```
/// let file = b"[core]\n\tworktree = \"../my lib\" # a comment\n";
/// assert_eq!(pvisor_core::driver::git_setting(file, "core", "worktree").unwrap(), b"../my lib");
/// ```
pub fn git_setting(file: &[u8], section: &str, key: &str) -> Option<Vec<u8>> {
    let last = parse(file).ok()?.into_iter().rfind(|setting| setting.is(section, key))?;
    Some(last.value.unwrap_or_else(|| b"true".to_vec()))
}

/// The places from which one of git's settings files has git take programs or further settings, as they are spelt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GitPaths {
    /// The files that it includes, under any condition. A relative one starts at the file's own folder.
    pub includes: Vec<PathBuf>,
    /// Each `core.hooksPath`, and each program that is named as `core.fsmonitor`. A relative one starts at the top of the work tree.
    pub hooks: Vec<PathBuf>,
    /// The shell commands of filters, diff and merge drivers, helpers, editors and the like. They start at the top of the work tree.
    pub commands: Vec<String>,
}

/// The shell command that a setting has git run.
fn command(setting: &Setting) -> Option<&[u8]> {
    const KEYS: &[&str] = &[
        "askpass",
        "browser",
        "clean",
        "difffilter",
        "driver",
        "editor",
        "external",
        "fsmonitor",
        "gitproxy",
        "helper",
        "packobjectshook",
        "pager",
        "process",
        "program",
        "receivepack",
        "recentobjectshook",
        "smtpserver",
        "smudge",
        "textconv",
        "tunnel",
        "uploadpack",
    ];
    let is_command = KEYS.contains(&&*setting.key)
        || setting.key.ends_with("command")
        || setting.key.ends_with("cmd")
        || setting.section == "pager"
        || (setting.key == "path" && matches!(&*setting.section, "browser" | "difftool" | "man" | "mergetool"));
    setting.text().strip_prefix(b"!").or(is_command.then(|| setting.text()))
}

/// Reads the contents of one of git's settings files. One that git would reject names nothing.
pub fn git_paths(file: &[u8]) -> GitPaths {
    let mut paths = GitPaths::default();
    for setting in parse(file).unwrap_or_default().iter().filter(|setting| !setting.text().is_empty()) {
        let path = || PathBuf::from(OsStr::from_bytes(setting.text()));
        paths.commands.extend(command(setting).map(|command| String::from_utf8_lossy(command).into_owned()));
        if setting.is("core", "hookspath") || (setting.is("core", "fsmonitor") && setting.text().contains(&b'/')) {
            paths.hooks.push(path());
        } else if matches!(&*setting.section, "include" | "includeif") && setting.key == "path" {
            paths.includes.push(path());
        }
    }
    paths
}

fn is_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

/// The settings of a file in their order, or the number of the line at which git would give up.
pub(crate) fn parse(file: &[u8]) -> Result<Vec<Setting>, usize> {
    let setting = |(_, piece)| if let Piece::Setting(setting) = piece { Some(setting) } else { None };
    Ok(pieces(file)?.into_iter().filter_map(setting).collect())
}

/// What a stretch of a settings file is.
pub(crate) enum Piece {
    Comment,
    /// A section and a subsection.
    Header(String, Option<Vec<u8>>),
    /// With any comment on its line.
    Setting(Setting),
}

/// Like [`parse`], with all that the file holds and where, short of the line's end.
pub(crate) fn pieces(file: &[u8]) -> Result<Vec<(Range<usize>, Piece)>, usize> {
    let mut parser = Parser(file.strip_prefix(b"\xef\xbb\xbf").unwrap_or(file));
    parser.pieces(file).ok_or_else(|| {
        let read = &file[..(file.len() - parser.0.len()).saturating_sub(1)];
        1 + read.iter().filter(|&&byte| byte == b'\n').count()
    })
}

/// What is left to read.
struct Parser<'a>(&'a [u8]);

impl Parser<'_> {
    /// The end of the file reads as the end of a line, and so does CRLF.
    fn next(&mut self) -> u8 {
        if self.0.starts_with(b"\r\n") {
            self.0 = &self.0[1..];
        }
        self.0.split_off_first().copied().unwrap_or(b'\n')
    }

    /// Reads the bytes that are `wanted`, in lower case, and the byte after them.
    fn word(&mut self, wanted: impl Fn(u8) -> bool) -> (String, u8) {
        let mut word = String::new();
        loop {
            match self.next() {
                byte if wanted(byte) => word.push(byte.to_ascii_lowercase().into()),
                byte => return (word, byte),
            }
        }
    }

    fn after_blanks(&mut self, mut byte: u8) -> u8 {
        while matches!(byte, b' ' | b'\t') {
            byte = self.next();
        }
        byte
    }

    fn pieces(&mut self, file: &[u8]) -> Option<Vec<(Range<usize>, Piece)>> {
        let (mut pieces, mut header) = (Vec::new(), None);
        // Each setting holds its header, so a long one over many keys must not multiply without end.
        let mut budget = self.0.len().saturating_mul(64);
        while !self.0.is_empty() {
            let start = file.len() - self.0.len();
            let piece = match self.next() {
                b'#' | b';' => {
                    self.word(|byte| byte != b'\n');
                    Piece::Comment
                }
                b'[' => {
                    let (section, subsection) = header.insert(self.header()?).clone();
                    Piece::Header(section, subsection)
                }
                b' ' | b'\t' | b'\r' | b'\n' => continue,
                first if first.is_ascii_alphabetic() => {
                    let (rest, end) = self.word(is_name);
                    let value = match self.after_blanks(end) {
                        b'\n' => None,
                        b'=' => Some(self.value()?),
                        _ => return None,
                    };
                    let Some((section, subsection)) = header.clone() else { continue };
                    budget = budget.checked_sub(section.len() + subsection.as_ref().map_or(0, Vec::len))?;
                    let key = format!("{}{rest}", char::from(first.to_ascii_lowercase()));
                    Piece::Setting(Setting { section, subsection, key, value })
                }
                _ => return None,
            };
            pieces.push((start..file[..file.len() - self.0.len()].trim_ascii_end().len(), piece));
        }
        Some(pieces)
    }

    fn header(&mut self) -> Option<(String, Option<Vec<u8>>)> {
        let (name, end) = self.word(|byte| is_name(byte) || byte == b'.');
        // `[section.subsection]` is an older spelling.
        let (section, mut subsection) = match name.split_once('.') {
            Some((section, rest)) => (section.to_owned(), Some(rest.as_bytes().to_vec())),
            None => (name, None),
        };
        if end == b']' {
            return (!section.is_empty()).then_some((section, subsection));
        }
        if end == b'"' || self.after_blanks(end) != b'"' {
            return None;
        }
        subsection.iter_mut().for_each(|name| name.push(b'.'));
        let name = subsection.get_or_insert_default();
        loop {
            let byte = match self.next() {
                b'"' => return (self.next() == b']').then_some((section, subsection)),
                b'\\' => self.next(),
                byte => byte,
            };
            name.push(Some(byte).filter(|&byte| byte != b'\n')?);
        }
    }

    fn value(&mut self) -> Option<Vec<u8>> {
        let (mut value, mut kept, mut quoted) = (Vec::new(), 0, false);
        loop {
            match self.next() {
                b'\n' if quoted => return None,
                b'\n' => break,
                b'#' | b';' if !quoted => {
                    self.word(|byte| byte != b'\n');
                    break;
                }
                blank @ (b' ' | b'\t' | b'\r') if !quoted => {
                    value.extend((!value.is_empty()).then_some(blank));
                    continue;
                }
                b'"' => quoted = !quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b'n' => value.push(b'\n'),
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    plain @ (b'\\' | b'"') => value.push(plain),
                    _ => return None,
                },
                byte => value.push(byte),
            }
            kept = value.len();
        }
        value.truncate(kept);
        Some(value)
    }
}

fn quote(text: &[u8], file: &mut Vec<u8>) {
    file.push(b'"');
    for &byte in text {
        match byte {
            b'\n' => file.extend(b"\\n"),
            b'\\' | b'"' => file.extend([b'\\', byte]),
            _ => file.push(byte),
        }
    }
    file.push(b'"');
}

/// A setting's key and value.
pub(crate) fn line(Setting { key, value, .. }: &Setting) -> Vec<u8> {
    let mut file = key.clone().into_bytes();
    if let Some(value) = value {
        file.extend(b" = ");
        // Other programs read this file too, and some know no quotes.
        if value.iter().all(|byte| byte.is_ascii_graphic() && !b"\"\\#;".contains(byte)) {
            file.extend(value);
        } else {
            quote(value, &mut file);
        }
    }
    file
}

/// A file from which git reads just these settings.
pub(crate) fn write(settings: &[Setting]) -> Vec<u8> {
    let (mut file, mut header) = (Vec::new(), None);
    for setting @ Setting { section, subsection, .. } in settings {
        if header.replace((section, subsection)) != Some((section, subsection)) {
            file.extend(format!("[{section}").bytes());
            if let Some(subsection) = subsection {
                file.push(b' ');
                quote(subsection, &mut file);
            }
            file.extend(b"]\n");
        }
        file.push(b'\t');
        file.extend(line(setting));
        file.push(b'\n');
    }
    file
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn as_git_lists(file: &[u8]) -> Option<Vec<u8>> {
        let saved = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&saved, file).unwrap();
        let output = Command::new("git").args(["config", "--list", "-z", "--file"]).arg(saved.path()).output().unwrap();
        output.status.success().then_some(output.stdout)
    }

    #[test]
    fn a_file_that_is_read_and_written_means_the_same_to_git() {
        let files: [&[u8]; 16] = [
            b"\xef\xbb\xbf[User]\r\n\tName = Zo\xeb  Q \r\n\temail=\"z@example.com\" ; mine\r\n",
            b"[core] autocrlf\n[a.B]x=1[not a header]\n[a.b \"C\"]y\t=\n",
            b"[alias]\nl = \"!f() { echo \\\"a;b\\\" #c\\n\\t; }; f\" \\\n  --more\\\\\n",
            b"[filter \"we\\\"ird \\\\ \\x]\"]clean = a\"\" b \"\"\n# [x]\n;y\n\rsmudge = \" cat \"",
            b"[a]\nb = c \\",
            b"[a]b",
            b"",
            b"[a]\nb = \"open\n",
            b"[a]\nb = \\q\n",
            b"[a]\nb # alone\n",
            b"[a]\n1b = c\n",
            b"[a \"b\" ]\nc\n",
            b"[a\"b\"]\nc\n",
            b"[]\nc\n",
            b"[a_b]\nc\n",
            b"[a \"b\nc\"]\nd\n",
        ];
        for file in files {
            let ours = parse(file).ok().map(|settings| as_git_lists(&write(&settings)).unwrap());
            assert_eq!(ours, as_git_lists(file), "{}", file.escape_ascii());
        }
        assert_eq!(parse(b"[a]\nb = c\nd = \"open\ne = f\n"), Err(3));
    }
}
