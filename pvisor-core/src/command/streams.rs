//! The host's ends of a command's pipes, and the Artifacts that its output becomes.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Waker, ready},
};

use bundle::{Recorder, internal::lock};
use rustix::io::Errno;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::unix::pipe::{Receiver, Sender},
};

const CHUNK: usize = 16 << 10;

/// The pipe types serve a terminal too, since they only read and write.
fn non_blocking(fd: OwnedFd) -> io::Result<OwnedFd> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    Ok(fd)
}

/// A terminal that is both read and written.
pub(super) struct Duplex {
    pub(super) reader: Receiver,
    pub(super) writer: Sender,
}

impl Duplex {
    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        let fd = non_blocking(fd)?;
        Ok(Self {
            reader: Receiver::from_owned_fd_unchecked(fd.try_clone()?)?,
            writer: Sender::from_owned_fd_unchecked(fd)?,
        })
    }
}

impl AsFd for Duplex {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

/// A command's input. Dropping it closes a pipe; on a terminal, type Ctrl-D.
#[derive(Debug)]
pub struct ChildInput(Sender);

impl ChildInput {
    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        Sender::from_owned_fd_unchecked(non_blocking(fd)?).map(Self)
    }
}

impl AsyncWrite for ChildInput {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Where a command's output is kept, and how much of it.
#[derive(Clone, Debug)]
pub(super) struct Keep {
    recorder: Recorder,
    open: OpenStreams,
    tool_call_id: Option<String>,
    limit: usize,
    tail: usize,
}

impl Keep {
    pub(super) fn new(
        recorder: &Recorder,
        open: &OpenStreams,
        tool_call_id: Option<String>,
        limit: usize,
        tail: usize,
    ) -> Self {
        Self { recorder: recorder.clone(), open: open.clone(), tool_call_id, limit, tail }
    }
}

/// One of a command's output streams. What passes through it becomes an Artifact, up to the output limit,
/// when the stream ends or is dropped.
pub struct ChildOutput(Arc<Mutex<Stream>>);

/// The output streams that the host may still hold when the boundary ends.
#[derive(Clone, Debug, Default)]
pub(crate) struct OpenStreams(Arc<Mutex<Vec<Weak<Mutex<Stream>>>>>);

impl OpenStreams {
    /// Stores what each has left, while the Bundle still takes it. The host can read it afterwards.
    pub(crate) fn keep_all(&self) -> io::Result<()> {
        let open = std::mem::take(&mut *lock(&self.0));
        open.iter().filter_map(Weak::upgrade).try_for_each(|stream| lock(&stream).cut().map(drop))
    }
}

/// What a stream has left for an [`Output`](super::Output).
#[derive(Default)]
pub(super) struct Rest {
    pub(super) start: Vec<u8>,
    pub(super) tail: Vec<u8>,
    pub(super) omitted: u64,
}

struct Stream {
    /// Whoever waits to read.
    reader: Option<Waker>,
    /// `None` once the stream has ended.
    fd: Option<Receiver>,
    name: &'static str,
    keep: Keep,
    kept: Vec<u8>,
    /// The last of what came after `kept`.
    tail: VecDeque<u8>,
    /// How much came between the two.
    omitted: u64,
    /// How much of `kept` the host has read.
    served: usize,
}

impl std::fmt::Debug for ChildOutput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ChildOutput").field("name", &lock(&self.0).name).finish_non_exhaustive()
    }
}

fn read(fd: &Receiver, buffer: &mut [u8]) -> io::Result<usize> {
    // `EIO` is how a terminal says that its other side is closed. If that side writes and closes during a read, the
    // error overtakes the last bytes, so only a second one is the end.
    for _ in 0..2 {
        match rustix::io::read(fd, &mut *buffer) {
            Err(Errno::IO) => {}
            other => return Ok(other?),
        }
    }
    Ok(0)
}

impl ChildOutput {
    pub(super) fn new(fd: OwnedFd, name: &'static str, keep: Keep) -> io::Result<Self> {
        Ok(Self::over(Receiver::from_owned_fd_unchecked(non_blocking(fd)?)?, name, keep))
    }

    fn over(fd: Receiver, name: &'static str, keep: Keep) -> Self {
        let open = keep.open.clone();
        let stream = Stream {
            reader: None,
            fd: Some(fd),
            name,
            keep,
            kept: Vec::new(),
            tail: VecDeque::new(),
            omitted: 0,
            served: 0,
        };
        let (stream, mut open) = (Arc::new(Mutex::new(stream)), lock(&open.0));
        open.retain(|other| other.strong_count() > 0);
        open.push(Arc::downgrade(&stream));
        Self(stream)
    }

    /// Reads to the end on the host's behalf. It may be cancelled.
    pub(super) async fn drain(&mut self) -> io::Result<()> {
        std::future::poll_fn(|context| {
            let (mut stream, mut buffer) = (lock(&self.0), [0; CHUNK]);
            while ready!(stream.poll_chunk(context, &mut buffer))? > 0 {}
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// The command has exited: takes what it left in the pipe, and ends the stream there. If background
    /// processes hold the pipe open, their output goes on in the stream that is returned.
    pub(super) fn cut(&mut self) -> io::Result<Option<Self>> {
        let mut stream = lock(&self.0);
        Ok(stream.cut()?.map(|fd| Self::over(fd, "background output", stream.keep.clone())))
    }

    /// The kept bytes that the host has not read.
    pub(super) fn into_rest(self) -> Rest {
        let stream = &mut *lock(&self.0);
        stream.kept.drain(..stream.served);
        Rest {
            start: std::mem::take(&mut stream.kept),
            tail: std::mem::take(&mut stream.tail).into(),
            omitted: stream.omitted,
        }
    }
}

impl Stream {
    fn note(&mut self, bytes: &[u8]) {
        let room = bytes.len().min(self.keep.limit - self.kept.len());
        self.kept.extend_from_slice(&bytes[..room]);
        let skipped = (bytes.len() - room).saturating_sub(self.keep.tail);
        self.tail.extend(&bytes[room + skipped..]);
        let displaced = self.tail.len().saturating_sub(self.keep.tail);
        self.tail.drain(..displaced);
        self.omitted += (skipped + displaced) as u64;
    }

    /// Ends the stream and stores its Artifact. It returns the descriptor, unless the stream had ended before.
    fn end(&mut self) -> io::Result<Option<Receiver>> {
        let fd = self.fd.take();
        self.reader.take().into_iter().for_each(Waker::wake);
        if fd.is_some() {
            let start = match self.omitted + self.tail.len() as u64 {
                0 => self.name.to_owned(),
                rest => format!("{} (without its last {rest} bytes)", self.name),
            };
            let tail = format!("{} (its last {} bytes)", self.name, self.tail.len());
            for (name, bytes) in [(start, &self.kept[..]), (tail, self.tail.make_contiguous())] {
                if !bytes.is_empty() {
                    let tool_call_id = self.keep.tool_call_id.as_deref();
                    self.keep.recorder.add_artifact(&name, tool_call_id, bytes).map_err(io::Error::other)?;
                }
            }
        }
        Ok(fd)
    }

    fn poll_chunk(&mut self, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let Some(fd) = &self.fd else { return Poll::Ready(Ok(0)) };
        self.reader = Some(context.waker().clone());
        let length = loop {
            ready!(fd.poll_read_ready(context))?;
            match fd.try_io(|| read(fd, buffer)) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                length => break length?,
            }
        };
        self.note(&buffer[..length]);
        if length == 0 {
            self.end()?;
        }
        Poll::Ready(Ok(length))
    }

    /// Takes what is in the pipe now, and ends the stream. It returns the descriptor if the pipe is still open.
    fn cut(&mut self) -> io::Result<Option<Receiver>> {
        const LARGEST_PIPE: usize = 1 << 20;
        let mut buffer = [0; CHUNK];
        let mut taken = 0;
        while let Some(fd) = self.fd.as_ref().filter(|_| taken <= LARGEST_PIPE) {
            match read(fd, &mut buffer) {
                Ok(0) => return self.end().map(|_| None),
                Ok(length) => {
                    self.note(&buffer[..length]);
                    taken += length;
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                Err(cause) => return Err(cause),
            }
        }
        self.end()
    }
}

impl AsyncRead for ChildOutput {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let stream = &mut *lock(&self.0);
        let waiting = &stream.kept[stream.served..];
        if !waiting.is_empty() || buffer.remaining() == 0 {
            let length = waiting.len().min(buffer.remaining());
            buffer.put_slice(&waiting[..length]);
            stream.served += length;
            return Poll::Ready(Ok(()));
        }
        let length = ready!(stream.poll_chunk(context, buffer.initialize_unfilled()))?;
        buffer.advance(length);
        stream.served = stream.kept.len();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Err(cause) = self.end() {
            tracing::warn!(%cause, "a command's output was not kept");
        }
    }
}
