//! The first process of a boundary.
//!
//! It has no policy of its own. The host sends it the system calls that build the boundary, the
//! last of which give up its privileges, and then has it fork a keeper for each command. It exits
//! when the host's end of the socket closes, however the host ended, or when the Run's time is up,
//! and that ends the boundary.

#![no_std]
#![no_main]

mod channel;
mod job;
mod keeper;
mod protocol;
mod runtime;
mod script;
mod sys;

use channel::Request;
use sys::Children;

/// The host starts the init with its socket as stdin.
const HOST: usize = 0;
/// Where the timer of the Run's time limit is kept. A keeper puts its command's stderr there.
const TIMER: usize = 2;

extern "C" fn main() -> ! {
    sys::reset_signals();
    // Nothing of the host's stays open, and received descriptors never land on stdio.
    sys::close_from(1);
    sys::duplicate(HOST, 1);
    sys::duplicate(HOST, 2);
    let children = Children::watch();
    let mut timer = None;
    loop {
        let woken = children.poll(HOST, sys::POLLIN, timer, None);
        if woken.has_expired {
            sys::exit(0);
        }
        children.reap(|_, _| ());
        if !woken.is_ready {
            continue;
        }
        let Some(mut request) = Request::receive(HOST) else { sys::exit(0) };
        match (request.kind, request.fds()) {
            (protocol::SCRIPT, _) => script::run(HOST, &mut request),
            (protocol::KEEP, &[socket]) => match sys::fork(0) {
                0 => keeper::keep(socket, &children),
                error @ ..0 => keeper::refuse(socket, error),
                _ => {}
            },
            (protocol::TIMER, &[given]) => {
                sys::duplicate(given, TIMER);
                timer = Some(TIMER);
            }
            (protocol::WATCH, _) => match sys::fork(0) {
                0 => sys::adopt_orphans(),
                ..0 => sys::exit(1),
                init => watch(init, &children, timer),
            },
            _ => sys::exit(1),
        }
        sys::close_from(children.fd() + 1);
    }
}

/// Without a PID namespace, nothing ends the boundary's processes unless this does.
fn watch(init: isize, children: &Children, timer: Option<usize>) -> ! {
    sys::adopt_orphans();
    let mut over = false;
    while !over {
        let woken = children.poll(HOST, sys::POLLRDHUP, timer, None);
        over = woken.is_ready || woken.has_expired;
        children.reap(|pid, _| over |= pid == init);
    }
    children.kill_all(|_, _| ());
    sys::exit(0)
}
