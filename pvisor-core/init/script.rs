//! Making the host's system calls.

use crate::{
    channel::{self, Request},
    protocol::{ATTACHED, CALL_WORDS, DATA, INSTEAD, MAX_FDS, NESTED_DATA, OPTIONAL, RESULT, SEND_FD, SKIPPED},
    sys,
};

/// Runs a script up to the first call that fails and is not optional, and replies with every result.
pub(crate) fn run(host: usize, request: &mut Request) {
    let mut attached = [0; MAX_FDS];
    attached[..request.fds().len()].copy_from_slice(request.fds());
    let base = request.body.address();
    let count = request.body.words()[0];
    request.body.words()[1..=count].fill(SKIPPED as usize);
    let (mut fds, mut fd_count) = ([0; MAX_FDS], 0);

    'calls: for index in 0..count {
        let words = request.body.words();
        let at = 1 + count + index * CALL_WORDS;
        let (number, flags, tags) = (words[at], words[at + 1] as u64, words[at + 2].to_le_bytes());
        if flags & INSTEAD != 0 && words[1 + (flags >> 32) as usize] as isize >= 0 {
            continue;
        }
        let mut arguments = [0; 6];
        for (place, argument) in arguments.iter_mut().enumerate() {
            let value = words[at + 3 + place];
            *argument = match tags[place] {
                DATA => base + value,
                NESTED_DATA => {
                    words[value / 8 + 1] += base;
                    base + value
                }
                RESULT if (words[1 + value] as isize) < 0 => continue 'calls,
                RESULT => words[1 + value],
                ATTACHED => attached[value],
                _ => value,
            };
        }
        // SAFETY: only the host can write to this socket, and the addresses that it gives lie in the body.
        let result = unsafe { sys::call(number, arguments) };
        request.body.words()[1 + index] = result as usize;
        if result < 0 && flags & OPTIONAL == 0 {
            break;
        }
        if result >= 0 && flags & SEND_FD != 0 {
            fds[fd_count] = result as i32;
            fd_count += 1;
        }
    }
    channel::send(host, &mut request.body.words()[1..=count], &fds[..fd_count]);
}
