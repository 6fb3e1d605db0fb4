//! The parent of one command. It adopts whatever the command orphans, so it can kill all of it.

use crate::{
    channel::Request,
    job::{self, Job},
    protocol::{
        COMMAND, COMMAND_WORDS, EXITED, EXITED_LINGERING, KILL_ALL, NO_DIRECTORY, NO_EXEC, NO_FORK, STARTED, STOPPED,
    },
    sys::{self, Children, Memory},
};

fn report(socket: usize, what: i32, value: i32) {
    sys::write(socket, &[what, value]);
}

/// Tells the host that no keeper could be forked.
pub(crate) fn refuse(socket: usize, error: isize) {
    report(socket, NO_FORK, -error as i32);
}

pub(crate) fn keep(socket: usize, children: &Children) -> ! {
    sys::adopt_orphans();
    let Some(mut request) = Request::receive(socket).filter(|request| request.kind == COMMAND) else { sys::exit(1) };
    let mut job = request.fds().get(4).map(|&host| Job::new(host));
    let timeout = request.body.words()[COMMAND_WORDS - 1];
    let command = match start(request) {
        Ok(command) => command,
        Err((what, error)) => {
            report(socket, what, -error as i32);
            sys::exit(0)
        }
    };
    report(socket, STARTED, 0);

    // The host holds the timeout too, unless it is stopped.
    let timer = if timeout == 0 { None } else { sys::timer(timeout) };
    let (mut status, mut reported) = (None, false);
    loop {
        let running = status.is_none();
        let mut ended = |pid, how| {
            if pid == command && running {
                status = Some(how);
            }
        };
        let mut closed = false;
        let look = job.as_ref().filter(|_| running).map(|_| job::LOOK_MILLIS);
        let woken = children.poll(socket, sys::POLLIN, timer.filter(|_| running), look);
        if woken.is_ready || woken.has_expired {
            let mut order = [KILL_ALL];
            closed = !woken.has_expired && sys::read(socket, &mut order) <= 0;
            // Once the command is collected, its number may be another's.
            if running {
                sys::kill(-command, if order == [KILL_ALL] { sys::SIGKILL } else { order[0].into() });
            }
            if order == [KILL_ALL] {
                children.kill_all(&mut ended);
            }
        }
        let lingering = children.reap(&mut ended);
        if status.is_none() && job.as_mut().is_some_and(|job| job.update(command)) {
            report(socket, STOPPED, 0);
        }
        if let Some(status) = status.filter(|_| !reported) {
            report(socket, if lingering { EXITED_LINGERING } else { EXITED }, status);
            reported = true;
        }
        if closed || !lingering {
            sys::exit(0);
        }
    }
}

/// Starts the command, and returns its pid, or what failed and how.
fn start(mut request: Request) -> Result<isize, (i32, isize)> {
    let &[stdin, stdout, stderr, ..] = request.fds() else { sys::exit(1) };
    let job_terminal = request.fds().get(3).copied();
    let &mut [terminal, paths, arguments, variables, ..] = request.body.words() else { sys::exit(1) };

    // The child's verdict, the directory, the paths, and two lists that each end in a null pointer.
    let argv = 2 + paths;
    let envp = argv + arguments + 1;
    let mut table = Memory::new(envp + variables + 1, true);
    let mut at = COMMAND_WORDS * 8;
    for slot in (1..envp - 1).chain(envp..envp + variables) {
        table.words()[slot] = request.body.address() + at;
        at += request.body.bytes()[at..].iter().take_while(|&&byte| byte != 0).count() + 1;
    }

    // SAFETY: the directory is a C string in the body.
    let entered = unsafe { sys::call(sys::CHDIR, [table.words()[1]]) };
    if entered < 0 {
        return Err((NO_DIRECTORY, entered));
    }
    // This also closes the keeper's copies of the init's socket.
    for (to, from) in [stdin, stdout, stderr].into_iter().enumerate() {
        sys::duplicate(from, to);
        sys::close(from);
    }
    if let Some(terminal) = job_terminal {
        sys::new_session();
        sys::take_terminal(terminal);
    }
    let command = sys::fork(sys::CLONE_VFORK);
    if command == 0 {
        sys::die_with_parent();
        if let Some(terminal) = job_terminal {
            sys::enter_foreground(terminal);
        } else {
            sys::new_session();
            if terminal != 0 {
                sys::take_terminal(0);
            }
        }
        sys::mask_signals(0);
        table.words()[0] = execute(&mut table, argv, envp) as usize;
        sys::exit(127);
    }
    (0..3).chain(job_terminal).for_each(sys::close);
    match table.words()[0] as isize {
        _ if command < 0 => Err((NO_FORK, command)),
        0 => Ok(command),
        error => Err((NO_EXEC, error)),
    }
}

/// Tries each path as `execvp` would, and returns the error that says the most.
fn execute(table: &mut Memory, argv: usize, envp: usize) -> isize {
    const ENOENT: isize = -2;
    const EACCES: isize = -13;
    const ENOTDIR: isize = -20;
    let (base, mut verdict) = (table.address(), ENOENT);
    for &path in &table.words()[2..argv] {
        // SAFETY: the path is a C string, and both lists are of C strings and end in a null pointer.
        match unsafe { sys::call(sys::EXECVE, [path, base + argv * 8, base + envp * 8]) } {
            ENOENT | ENOTDIR => {}
            EACCES => verdict = EACCES,
            other => return other,
        }
    }
    verdict
}
