//! Messages with descriptors, on a Unix stream socket.

use crate::{
    protocol::MAX_FDS,
    sys::{self, Memory},
};

/// A `cmsghdr` with its descriptors.
#[repr(C)]
struct Rights {
    length: usize,
    level: i32,
    kind: i32,
    fds: [i32; MAX_FDS],
}

const RIGHTS_HEADER: usize = 16;

/// Calls `sendmsg` or `recvmsg` on one buffer.
fn transfer(number: usize, socket: usize, buffer: &mut [usize], rights: &mut Rights, room: usize) -> isize {
    const WAIT_ALL_AND_CLOEXEC: usize = 0x100 | 0x4000_0000;
    let vector = [buffer.as_mut_ptr() as usize, size_of_val(buffer)];
    let mut header = [0, 0, vector.as_ptr() as usize, 1, &raw mut *rights as usize, room, 0];
    let flags = if number == sys::RECVMSG { WAIT_ALL_AND_CLOEXEC } else { 0 };
    // SAFETY: `header` is laid out as a `msghdr`, and all that it points to is borrowed for the call.
    unsafe { sys::call(number, [socket, header.as_mut_ptr() as usize, flags]) }
}

pub(crate) struct Request {
    pub(crate) kind: u64,
    /// The body, and at least one zero byte after it.
    pub(crate) body: Memory,
    fds: [usize; MAX_FDS],
    fd_count: usize,
}

impl Request {
    /// The next request, or `None` once the other end is closed.
    pub(crate) fn receive(socket: usize) -> Option<Self> {
        let mut header = [0; 2];
        let mut rights = Rights { length: 0, level: 0, kind: 0, fds: [0; MAX_FDS] };
        if transfer(sys::RECVMSG, socket, &mut header, &mut rights, size_of::<Rights>()) != 16 {
            return None;
        }
        let [kind, length] = header;
        let mut body = Memory::new(length / 8 + 1, false);
        let mut filled = 0;
        while filled < length {
            match sys::read(socket, body.bytes().get_mut(filled..length)?) {
                ..=0 => return None,
                read => filled += read as usize,
            }
        }
        let fd_count = rights.length.saturating_sub(RIGHTS_HEADER) / 4;
        Some(Self { kind: kind as u64, body, fds: rights.fds.map(|fd| fd as usize), fd_count })
    }

    pub(crate) fn fds(&self) -> &[usize] {
        &self.fds[..self.fd_count]
    }
}

/// Sends words, with descriptors attached.
pub(crate) fn send(socket: usize, words: &mut [usize], fds: &[i32]) {
    let mut rights = Rights { length: RIGHTS_HEADER + size_of_val(fds), level: 1, kind: 1, fds: [0; MAX_FDS] };
    rights.fds[..fds.len()].copy_from_slice(fds);
    let room = if fds.is_empty() { 0 } else { rights.length };
    if transfer(sys::SENDMSG, socket, words, &mut rights, room) != size_of_val(words) as isize {
        sys::exit(1);
    }
}
