//! Tells which files a shell script runs, as opposed to those that it only hands to a program, such as a linter.

use std::collections::HashMap;

/// Commands within commands are followed so far.
const DEPTH: usize = 8;
/// A longer value is no path, and is not put in for its variable.
const VALUE: usize = 1024;

/// Words after which the command proper is still to come.
const PREFIXES: &str = "! { bundle builtin bunx chronic command cross-env do dotenv elif else env exec flock hatch if mise \
                        nice nohup npm npx pdm pipenv pipx pixi pnpm poetry run rye setsid stdbuf sudo then time timeout \
                        until uv uvx while xargs yarn";
/// Programs that read a script as part of their own, or run it as a shell.
const SHELLS: &str = ". ash bash dash fish ksh sh source source_env source_env_if_exists zsh";
/// Other programs whose first operand is code, without any version at the end of their names.
const INTERPRETERS: &str = "awk bun deno dotenv_if_exists elixir gawk go java jiti julia lua node nodejs perl php powershell \
                            pwsh pypy python rscript ruby swift ts-node tsx zx";
/// Their options, and those of the prefixes, whose value is the next word.
const WITH_VALUE: &str =
    "-o +o -W -X -I --config --env-file --extra --from --group --package --project --python --with";
/// Options whose value is code as well.
const PRELOADS: &str = "-r --require --import --loader --preload";

fn is_in(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|known| known == word)
}

/// What a script runs. A path that began with an unknown variable or a substitution is given without that.
#[derive(Default)]
pub(super) struct Runs {
    /// Each with whether a shell reads it.
    pub(super) files: Vec<(String, bool)>,
    /// The folders that it changes to.
    pub(super) folders: Vec<String>,
    variables: HashMap<String, String>,
}

impl Runs {
    pub(super) fn of(script: &str) -> Self {
        let mut runs = Self::default();
        runs.script(script, DEPTH);
        runs
    }

    /// Reads a command that is split into words already.
    pub(super) fn of_words(words: &[String]) -> Self {
        let mut runs = Self::default();
        runs.command(words, DEPTH);
        runs
    }

    fn script(&mut self, script: &str, depth: usize) {
        if let Some(depth) = depth.checked_sub(1) {
            commands(script).iter().for_each(|words| self.command(words, depth));
        }
    }

    fn expand(&self, word: &str) -> String {
        let Some(rest) = word.strip_prefix('$') else { return word.to_owned() };
        let end = rest.find('/').unwrap_or(rest.len());
        let value = self.variables.get(rest[..end].trim_matches(['{', '}']));
        value.map_or_else(|| word.to_owned(), |value| format!("{value}{}", &rest[end..]))
    }

    fn file(&mut self, word: &str, is_shell: bool) {
        self.files.extend(path(&self.expand(word)).map(|path| (path, is_shell)));
    }

    fn command(&mut self, words: &[String], depth: usize) {
        // Whether a launcher such as `uv run` came before, and the interpreter whose script is still to come.
        let (mut is_launched, mut interpreter) = (false, None::<String>);
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let word = self.expand(word);
            let name = word.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
            let bare = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
            let is_shell = interpreter.as_ref().is_some_and(|name| is_in(SHELLS, name));
            let mut next = || words.next().map_or("", String::as_str);
            if word.starts_with(['-', '+']) {
                let is_short = !word.starts_with("--");
                match (interpreter.as_deref(), word.split_once('=')) {
                    _ if is_shell && is_short && word.ends_with('c') => return self.script(next(), depth),
                    // These only check the syntax.
                    _ if (is_shell && word == "-n") || word == "--check" => return,
                    (Some("python" | "pypy"), _) if word == "-m" => {
                        let module = next().replace('.', "/");
                        return [".py", "/__main__.py", "/__init__.py"]
                            .iter()
                            .for_each(|end| self.file(&format!("{module}{end}"), false));
                    }
                    (Some(_), _) if !is_shell && is_in("-c -e --eval --test", &word) => return,
                    (_, Some((option, value))) if is_in(PRELOADS, option) => self.file(value, false),
                    (Some(_), _) if is_in(PRELOADS, &word) => self.file(next(), false),
                    _ if is_in(WITH_VALUE, &word) || (is_shell && is_short && word.ends_with('o')) => _ = next(),
                    _ => {}
                }
            } else if interpreter.is_some() {
                if word != "run" {
                    return self.file(&word, is_shell);
                }
            } else if let Some((variable, value)) = word.split_once('=') {
                let value = self.expand(value);
                self.variables.extend((value.len() <= VALUE).then(|| (variable.to_owned(), value)));
            } else if is_in("cd pushd", &word) {
                return self.folders.extend(path(&self.expand(next())));
            } else if is_in(SHELLS, &name) || is_in(INTERPRETERS, bare) {
                if word.contains('/') {
                    self.file(&word, false);
                }
                interpreter = Some(if is_in(SHELLS, &name) { name.clone() } else { bare.to_owned() });
            } else if name.starts_with('$') && ["bash", "node", "python", "shell"].iter().any(|it| name.contains(it)) {
                // A variable such as `$PYTHON` holds an interpreter.
                interpreter = Some(String::new());
            } else if is_in(PREFIXES, &name) || is_in("export local readonly", &word) {
                is_launched = true;
            } else if !(is_launched && word.trim_end_matches(['s', 'm']).parse::<f64>().is_ok()) {
                if word.contains('/') || (is_launched && word.contains('.')) {
                    self.file(&word, false);
                }
                return;
            }
        }
    }
}

/// The path that a word names, after any variable for a folder in front.
pub(super) fn path(word: &str) -> Option<String> {
    let known = match word.rfind('$') {
        Some(at) => {
            let start = word[at..].find('}').map_or(at, |end| at + end);
            word[start..].split_once('/')?.1
        }
        None => word,
    };
    (!known.is_empty()).then(|| known.to_owned())
}

/// A command that is being read.
#[derive(Default)]
struct Open {
    words: Vec<String>,
    word: String,
    quote: Option<char>,
    /// Whether the next word is the file of a redirection.
    is_redirected: bool,
}

impl Open {
    fn end_word(&mut self) {
        let word = std::mem::take(&mut self.word);
        if !word.is_empty() && !std::mem::take(&mut self.is_redirected) {
            self.words.push(word);
        }
    }

    fn end(&mut self) -> Vec<String> {
        self.end_word();
        self.is_redirected = false;
        std::mem::take(&mut self.words)
    }
}

/// The simple commands of a script, each as its words without quotes. A substitution leaves a `$` in its word.
fn commands(script: &str) -> Vec<Vec<String>> {
    let (mut all, mut open) = (Vec::new(), Open::default());
    // The commands around a substitution, each with the character that leads back to it.
    let mut outer: Vec<(Open, char)> = Vec::new();
    let mut letters = script.trim_start_matches('\u{feff}').chars().peekable();
    while let Some(letter) = letters.next() {
        match (open.quote, letter) {
            (Some(quote), _) if quote == letter => open.quote = None,
            (Some('\''), _) => open.word.push(letter),
            (_, '\\') => open.word.extend(letters.next().filter(|&next| next != '\n')),
            (None, _) if outer.last().is_some_and(|(_, end)| *end == letter) => {
                all.push(open.end());
                open = outer.pop().unwrap_or_default().0;
            }
            (_, '$' | '`') if letter == '`' || letters.next_if_eq(&'(').is_some() => {
                open.word.push('$');
                outer.push((std::mem::take(&mut open), if letter == '`' { '`' } else { ')' }));
            }
            (None, '"' | '\'') => open.quote = Some(letter),
            (None, '#') if open.word.is_empty() => while letters.next_if(|&next| next != '\n').is_some() {},
            (None, '<' | '>') => {
                open.end_word();
                letters.next_if_eq(&'&');
                // What an interpreter reads from its input is its script.
                open.is_redirected = letter == '>';
            }
            (None, '\n' | ';' | '&' | '|' | '(' | ')') => all.push(open.end()),
            (None, ' ' | '\t' | '\r') => open.end_word(),
            _ => open.word.push(letter),
        }
    }
    all.push(open.end());
    all
}
