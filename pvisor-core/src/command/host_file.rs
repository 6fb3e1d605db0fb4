//! Stands between a command and a file of the host that is one of its streams.
//!
//! A descriptor gives more than the stream. Its holder can empty the file, change its mode and times, and open it again
//! to read what it was only meant to add to. So the command gets a sealed copy or a pipe instead.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::{FileExt, FileTypeExt, MetadataExt},
    },
    sync::{Arc, Mutex},
};

use bundle::internal::lock;
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstatfs, makedev, memfd_create},
    io::{ioctl_fionbio, ioctl_fionread, retry_on_intr},
    pipe::{PipeFlags, pipe_with},
};

/// Input up to this size is copied, so that the command can seek in it.
const LARGEST_COPY: u64 = 16 << 20;
const CHUNK: usize = 64 << 10;

/// The host's files among one command's streams.
#[derive(Default)]
pub(super) struct HostFiles {
    input: Option<Input>,
    outputs: Vec<Arc<Mutex<Output>>>,
    /// The last output's device and inode, with its pipe. Two streams to one file share it, and so keep their order.
    shared: Option<((u64, u64), OwnedFd)>,
}

struct Input {
    file: File,
    /// What the command reads.
    theirs: File,
    /// If that is a pipe, how far the file has been sent into it, or why it could not be.
    sent: Option<Arc<Mutex<io::Result<u64>>>>,
}

struct Output {
    file: File,
    /// `None` once it has ended.
    pipe: Option<Arc<File>>,
    failure: Option<io::Error>,
}

fn wait_for(fds: &mut [PollFd<'_>]) -> io::Result<()> {
    Ok(retry_on_intr(|| poll(fds, None)).map(drop)?)
}

fn background(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("pvisor-stream".to_owned()).spawn(work).map(drop)
}

impl HostFiles {
    /// What a command gets for `fd` as its input or its output. `None` is the boundary's own `/dev/null`.
    pub(super) fn lend(&mut self, fd: BorrowedFd<'_>, is_input: bool) -> io::Result<Option<OwnedFd>> {
        const PIPEFS: u64 = 0x5049_5045;
        let file = File::from(fd.try_clone_to_owned()?);
        let found = file.metadata()?;
        let kind = found.file_type();
        let is_nameless = kind.is_socket() || (kind.is_fifo() && fstatfs(&file)?.f_type as u64 == PIPEFS);
        if kind.is_dir() {
            // It would be a way into the host's file tree.
            Err(io::Error::new(ErrorKind::IsADirectory, "a folder cannot be a command's stream"))
        } else if kind.is_char_device() && found.rdev() == makedev(1, 3) {
            Ok(None)
        } else if is_nameless || rustix::termios::isatty(&file) {
            Ok(Some(file.into()))
        } else if is_input {
            let input = Input::new(file, kind.is_file(), found.len())?;
            Ok(Some(self.input.insert(input).theirs.try_clone()?.into()))
        } else {
            self.output(file, (found.dev(), found.ino())).map(Some)
        }
    }

    fn output(&mut self, file: File, identity: (u64, u64)) -> io::Result<OwnedFd> {
        if let Some((_, writer)) = self.shared.take().filter(|(other, _)| *other == identity) {
            return Ok(writer);
        }
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        ioctl_fionbio(&reader, true)?;
        let pipe = Arc::new(File::from(reader));
        let output = Arc::new(Mutex::new(Output { file, pipe: Some(Arc::clone(&pipe)), failure: None }));
        self.outputs.push(Arc::clone(&output));
        self.shared = Some((identity, writer.try_clone()?));
        background(
            move || while wait_for(&mut [PollFd::new(&pipe, PollFlags::IN)]).is_ok() && lock(&output).pass_on() {},
        )?;
        Ok(writer)
    }

    /// All streams are connected.
    pub(super) fn connected(&mut self) {
        self.shared = None;
    }

    /// Writes out what the command has written so far, and leaves the input where it stopped reading.
    pub(super) async fn settle(&mut self) -> io::Result<()> {
        if self.input.is_none() && self.outputs.is_empty() {
            return Ok(());
        }
        let (input, outputs) = (self.input.take(), self.outputs.clone());
        let settled = tokio::task::spawn_blocking(move || {
            let written = outputs.iter().map(|output| {
                let mut output = lock(output);
                output.pass_on();
                output.failure.take().map_or(Ok(()), Err)
            });
            written.fold(input.map_or(Ok(()), Input::finish), Result::and)
        });
        settled.await?
    }
}

impl Output {
    /// Moves what is in the pipe to the file, and says whether more can come.
    fn pass_on(&mut self) -> bool {
        let Some(pipe) = self.pipe.take() else { return false };
        let mut buffer = vec![0; ioctl_fionread(&pipe).unwrap_or(0).max(1) as usize];
        let passed = (&*pipe).read(&mut buffer).and_then(|length| {
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                match self.file.write(rest) {
                    Ok(0) => return Err(ErrorKind::WriteZero.into()),
                    Ok(written) => rest = &rest[written..],
                    Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                        wait_for(&mut [PollFd::new(&self.file, PollFlags::OUT)])?;
                    }
                    Err(cause) => return Err(cause),
                }
            }
            Ok(length)
        });
        match passed {
            Ok(0) => {}
            Ok(_) => self.pipe = Some(pipe),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => self.pipe = Some(pipe),
            // The reader of a FIFO has left, which the command now learns as it would have.
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => {}
            Err(cause) => self.failure = Some(cause),
        }
        self.pipe.is_some()
    }
}

impl Input {
    fn new(mut file: File, is_regular: bool, size: u64) -> io::Result<Self> {
        let start = if is_regular { Some(file.stream_position()?) } else { None };
        // The files of /proc have contents and no size.
        if let Some(start) = start.filter(|_| (1..=LARGEST_COPY).contains(&size)) {
            let mut theirs = File::from(memfd_create("stdin", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
            let mut buffer = vec![0; CHUNK];
            let mut at = 0;
            while let length @ 1.. = file.read_at(&mut buffer[..CHUNK.min((size - at) as usize)], at)? {
                theirs.write_all(&buffer[..length])?;
                at += length as u64;
            }
            fcntl_add_seals(&theirs, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
            theirs.seek(SeekFrom::Start(start))?;
            return Ok(Self { file, theirs, sent: None });
        }
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        ioctl_fionbio(&writer, true)?;
        let sent = Arc::new(Mutex::new(Ok(start.unwrap_or(0))));
        let (source, progress, pipe) = (file.try_clone()?, Arc::clone(&sent), File::from(writer));
        background(move || {
            if let Err(cause) = feed(&source, start, &pipe, &progress) {
                *lock(&progress) = Err(cause);
            }
        })?;
        Ok(Self { file, theirs: reader.into(), sent: Some(sent) })
    }

    fn finish(mut self) -> io::Result<()> {
        let position = match &self.sent {
            None => self.theirs.stream_position()?,
            Some(sent) => {
                let mut sent = lock(sent);
                std::mem::replace(&mut *sent, Ok(0))?.saturating_sub(ioctl_fionread(&self.theirs)?)
            }
        };
        if self.file.metadata()?.is_file() {
            self.file.seek(SeekFrom::Start(position))?;
        }
        Ok(())
    }
}

/// Sends `source` into `pipe` until either ends. A regular file is read from `at`, and its own position does not move.
fn feed(mut source: &File, mut at: Option<u64>, mut pipe: &File, sent: &Mutex<io::Result<u64>>) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        let mut ready = [PollFd::new(&source, PollFlags::IN), PollFd::from_borrowed_fd(pipe.as_fd(), PollFlags::ERR)];
        wait_for(&mut ready)?;
        if !ready[1].revents().is_empty() {
            return Ok(());
        }
        let length = match at {
            Some(at) => source.read_at(&mut buffer, at),
            None => source.read(&mut buffer),
        };
        let mut rest = match length {
            Ok(0) => return Ok(()),
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => continue,
            length => &buffer[..length?],
        };
        while !rest.is_empty() {
            let mut ready = [PollFd::new(&pipe, PollFlags::OUT)];
            wait_for(&mut ready)?;
            if ready[0].revents().contains(PollFlags::ERR) {
                return Ok(());
            }
            let mut sent = lock(sent);
            let written = match pipe.write(rest) {
                Err(cause) if cause.kind() == ErrorKind::BrokenPipe => return Ok(()),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => 0,
                written => written?,
            };
            rest = &rest[written..];
            at = at.map(|at| at + written as u64);
            *sent = Ok(at.unwrap_or(0));
        }
    }
}
