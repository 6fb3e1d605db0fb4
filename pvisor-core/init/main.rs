//! The first process of a boundary.
//!
//! It has no policy of its own. The host sends it the system calls that build the boundary, the
//! last of which give up its privileges, and then has it fork a keeper for each command. It exits
//! when the host's end of the socket closes, however the host ended, and that ends the boundary.

#![no_std]
#![no_main]

mod channel;
mod keeper;
mod protocol;
mod runtime;
mod script;
mod sys;

use channel::Request;
use sys::Children;

/// The host starts the init with its socket as stdin.
const HOST: usize = 0;

extern "C" fn main() -> ! {
    sys::reset_signals();
    // Nothing of the host's stays open, and received descriptors never land on stdio.
    sys::close_from(1);
    sys::duplicate(HOST, 1);
    sys::duplicate(HOST, 2);
    let children = Children::watch();
    loop {
        let host_spoke = children.poll(HOST, sys::POLLIN);
        children.reap(|_, _| ());
        if !host_spoke {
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
            (protocol::WATCH, _) => match sys::fork(0) {
                0 => sys::adopt_orphans(),
                ..0 => sys::exit(1),
                init => watch(init, &children),
            },
            _ => sys::exit(1),
        }
        sys::close_from(children.fd() + 1);
    }
}

/// Without a PID namespace, nothing ends the boundary's processes unless this does.
fn watch(init: isize, children: &Children) -> ! {
    sys::adopt_orphans();
    let mut over = false;
    while !over {
        over = children.poll(HOST, sys::POLLRDHUP);
        children.reap(|pid, _| over |= pid == init);
    }
    children.kill_all(|_, _| ());
    sys::exit(0)
}
