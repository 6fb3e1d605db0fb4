//! What the host and the init say to each other. Both compile this file.
//!
//! A request is a header of two native words (its kind and the length of its body), with any
//! descriptors attached, and then the body.

/// The most descriptors on one message.
pub(crate) const MAX_FDS: usize = 8;

/// Make the system calls of the body, and reply with their results.
///
/// The body is a count, a word per call for its result, [`CALL_WORDS`] words per call, then data.
pub(crate) const SCRIPT: u64 = 1;
/// Fork a keeper, which serves one command on the attached socket.
pub(crate) const KEEP: u64 = 2;
/// Fork. The child goes on as the init, and the parent kills all that is left once it or the host is gone.
pub(crate) const WATCH: u64 = 3;
/// To a keeper: start a command on the three attached descriptors. With two more, it is the foreground job of the
/// first, a terminal, and stands still while the second, the host's `stat` file in /proc, says that the host does.
///
/// The body is [`COMMAND_WORDS`] words (whether stdin is its terminal, the numbers of paths to try, arguments and
/// variables, and its timeout in milliseconds or zero), then C strings: the directory, the paths, the arguments,
/// the variables.
pub(crate) const COMMAND: u64 = 4;
pub(crate) const COMMAND_WORDS: usize = 5;
/// End the boundary when the attached timer expires.
pub(crate) const TIMER: u64 = 5;

/// A call is its number, its flags, a tag byte per argument, and six arguments.
pub(crate) const CALL_WORDS: usize = 9;
/// The script goes on if this call fails.
pub(crate) const OPTIONAL: u64 = 1;
/// The result is a descriptor, to be sent with the reply.
pub(crate) const SEND_FD: u64 = 2;
/// The call is made only if the one whose index is in the upper half of the flags failed.
pub(crate) const INSTEAD: u64 = 4;
/// The result of a call that was not made.
pub(crate) const SKIPPED: i64 = i64::MIN;

/// The argument is an offset into the body, and stands for its address. An untagged one is a number.
pub(crate) const DATA: u8 = 1;
/// As [`DATA`], for a structure whose second word is such an offset too.
pub(crate) const NESTED_DATA: u8 = 2;
/// The argument is the index of an earlier call, and stands for its result. If that failed, this call is skipped.
pub(crate) const RESULT: u8 = 3;
/// The argument is the index of an attached descriptor.
pub(crate) const ATTACHED: u8 = 4;

// A keeper's report is two native 32-bit numbers: one of these, and an error number or a wait status.
pub(crate) const STARTED: i32 = 1;
pub(crate) const NO_DIRECTORY: i32 = 2;
pub(crate) const NO_FORK: i32 = 3;
pub(crate) const NO_EXEC: i32 = 4;
pub(crate) const EXITED: i32 = 5;
/// The command exited and left processes behind. The keeper closes its socket when they are gone.
pub(crate) const EXITED_LINGERING: i32 = 6;
/// The command, a terminal's job, has stopped.
pub(crate) const STOPPED: i32 = 7;

// An order to a keeper is one byte: a signal for the command's process group, or one of these.
/// Kill the command and all that it started. Closing the socket does the same.
pub(crate) const KILL_ALL: u8 = 255;
