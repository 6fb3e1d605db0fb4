//! Lists of system calls for the init to make, each under the name of its step.

use std::{
    collections::HashMap,
    ffi::{CStr, c_long},
    io,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    rc::Rc,
};

use super::protocol::{ATTACHED, CALL_WORDS, DATA, INSTEAD, NESTED_DATA, OPTIONAL, RESULT, SEND_FD, SKIPPED};
use crate::{Error, Result};

/// A call of a script. As an argument, it stands for the call's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Call(usize);

#[derive(Debug)]
pub(super) enum Arg {
    Number(u64),
    /// The address of these bytes, which a zero byte follows.
    Bytes(Vec<u8>),
    /// The address of a length and a pointer to these bytes, as in a `sock_fprog`.
    Counted(u64, Vec<u8>),
    Result(Call),
    Attached(usize),
}

macro_rules! conversions {
    ($($type:ty => |$value:ident| $arg:expr;)*) => {$(
        impl From<$type> for Arg {
            fn from($value: $type) -> Self {
                $arg
            }
        }
    )*};
}

conversions! {
    i32 => |number| Self::Number(i64::from(number).cast_unsigned());
    u32 => |number| Self::Number(number.into());
    u64 => |number| Self::Number(number);
    usize => |number| Self::Number(number as u64);
    &[u8] => |bytes| Self::Bytes(bytes.to_vec());
    &[u64] => |words| Self::Bytes(words.iter().flat_map(|word| word.to_ne_bytes()).collect());
    &str => |text| text.as_bytes().into();
    &CStr => |text| text.to_bytes().into();
    &Path => |path| path.as_os_str().as_bytes().into();
    Call => |call| Self::Result(call);
}

/// Adds a system call to a script: `call!(script, SYS_close, fd)`.
macro_rules! call {
    ($script:expr, $number:ident $(, $argument:expr)* $(,)?) => {{
        let arguments = vec![$($crate::linux::script::Arg::from($argument)),*];
        $script.push(libc::$number, arguments)
    }};
}
pub(super) use call;

#[derive(Debug)]
enum Step {
    Named(String, Option<&'static str>),
    /// Mounting an overlay here, for which a driver may have something else.
    Overlay(PathBuf),
}

#[derive(Debug)]
struct Entry {
    number: c_long,
    flags: u64,
    arguments: Vec<Arg>,
    step: Rc<Step>,
}

/// The init closes every descriptor that a script opened when the script ends.
#[derive(Debug)]
pub(super) struct Script<'fd> {
    entries: Vec<Entry>,
    attached: Vec<BorrowedFd<'fd>>,
    step: Rc<Step>,
    /// Whether the calls now being added are optional.
    pub(super) lenient: bool,
}

impl<'fd> Script<'fd> {
    pub(super) fn new(step: &str, remedy: Option<&'static str>) -> Self {
        let step = Rc::new(Step::Named(step.to_owned(), remedy));
        Self { entries: Vec::new(), attached: Vec::new(), step, lenient: false }
    }

    /// Names the calls that follow, for their errors.
    pub(super) fn step(&mut self, step: impl Into<String>, remedy: Option<&'static str>) {
        self.step = Rc::new(Step::Named(step.into(), remedy));
    }

    pub(super) fn overlay_step(&mut self, path: &Path) {
        self.step = Rc::new(Step::Overlay(path.to_owned()));
    }

    pub(super) fn push(&mut self, number: c_long, arguments: Vec<Arg>) -> Call {
        let flags = if self.lenient { OPTIONAL } else { 0 };
        self.entries.push(Entry { number, flags, arguments, step: Rc::clone(&self.step) });
        Call(self.entries.len() - 1)
    }

    /// Lets the script go on if `call` fails. Calls that use its result are then skipped.
    pub(super) fn optional(&mut self, call: Call) -> Call {
        self.entries[call.0].flags |= OPTIONAL;
        call
    }

    /// Makes the calls from index `start` on only if `earlier` did not succeed.
    pub(super) fn all_instead_of(&mut self, earlier: Call, start: usize) {
        self.entries[start..].iter_mut().for_each(|entry| entry.flags |= INSTEAD | (earlier.0 as u64) << 32);
    }

    /// Has the descriptor that `call` returns sent to the host.
    pub(super) fn send_back(&mut self, call: Call) -> Call {
        self.entries[call.0].flags |= SEND_FD;
        call
    }

    pub(super) fn attach(&mut self, fd: BorrowedFd<'fd>) -> Arg {
        self.attached.push(fd);
        Arg::Attached(self.attached.len() - 1)
    }

    pub(super) fn attached(&self) -> &[BorrowedFd<'fd>] {
        &self.attached
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let data_start = (1 + self.len() * (1 + CALL_WORDS)) * 8;
        let mut words = vec![0; 1 + self.len()];
        words[0] = self.len() as u64;
        let mut data = Vec::new();
        for entry in &self.entries {
            let (mut tags, mut values) = ([0; 8], [0; 6]);
            for (place, argument) in entry.arguments.iter().enumerate() {
                let offset = (data_start + data.len()) as u64;
                (tags[place], values[place]) = match argument {
                    Arg::Number(number) => (0, *number),
                    Arg::Result(call) => (RESULT, call.0 as u64),
                    Arg::Attached(index) => (ATTACHED, *index as u64),
                    Arg::Bytes(bytes) => {
                        data.extend(bytes.iter().chain(&[0]));
                        (DATA, offset)
                    }
                    Arg::Counted(count, bytes) => {
                        data.extend(count.to_ne_bytes().iter().chain(&(offset + 16).to_ne_bytes()).chain(bytes));
                        (NESTED_DATA, offset)
                    }
                };
                data.resize(data.len().next_multiple_of(8), 0);
            }
            words.extend([entry.number.cast_unsigned(), entry.flags, u64::from_le_bytes(tags)]);
            words.extend(values);
        }
        let mut body = Vec::with_capacity(data_start + data.len());
        words.iter().for_each(|word| body.extend_from_slice(&word.to_ne_bytes()));
        body.extend(data);
        body
    }

    pub(super) fn results(self, reply: &[u8], fds: Vec<OwnedFd>) -> Result<Results> {
        let values: Vec<i64> = reply.as_chunks().0.iter().map(|word| i64::from_ne_bytes(*word)).collect();
        let (mut received, mut fds) = (HashMap::new(), fds.into_iter());
        for (index, (entry, &value)) in self.entries.iter().zip(&values).enumerate() {
            let cause = if value >= 0 && entry.flags & SEND_FD != 0 {
                let Some(fd) = fds.next() else { return Err(entry.step.error(rustix::io::Errno::MFILE.into())) };
                received.insert(Call(index), fd);
                continue;
            } else if value < 0 && value != SKIPPED && entry.flags & OPTIONAL == 0 {
                io::Error::from_raw_os_error(-value as i32)
            } else {
                continue;
            };
            return Err(entry.step.error(cause));
        }
        Ok(Results { values, fds: received })
    }
}

impl Step {
    fn error(&self, cause: io::Error) -> Error {
        match self {
            Self::Named(step, remedy) => Error::boundary(step, cause, *remedy),
            Self::Overlay(path) => Error::Overlay { path: path.clone(), cause },
        }
    }
}

#[derive(Debug)]
pub(super) struct Results {
    values: Vec<i64>,
    fds: HashMap<Call, OwnedFd>,
}

impl Results {
    pub(super) fn succeeded(&self, call: Call) -> bool {
        self.values[call.0] >= 0
    }

    /// Why a call that was made failed.
    pub(super) fn error(&self, call: Call) -> Option<io::Error> {
        let value = self.values[call.0];
        (value < 0 && value != SKIPPED).then(|| io::Error::from_raw_os_error(-value as i32))
    }

    /// The descriptor of a call that was sent back.
    pub(super) fn take_fd(&mut self, call: Call) -> io::Result<OwnedFd> {
        self.fds.remove(&call).ok_or_else(|| self.error(call).unwrap_or_else(|| io::ErrorKind::NotFound.into()))
    }
}
