//! Job control for a command that runs on behalf of the host's terminal.
//!
//! The kernel stops no process group whose parent is in another session. So the keeper leads the terminal's
//! session, as a shell would, and the command is its foreground job.

use crate::sys;

/// How often the host is looked at. Nothing tells a process that one which is not its child has stopped.
pub(crate) const LOOK_MILLIS: usize = 100;

pub(crate) struct Job {
    /// The host's `stat` file in /proc.
    host: usize,
    is_stopped: bool,
    /// It was stopped here, because the host was.
    follows_host: bool,
}

impl Job {
    pub(crate) fn new(host: usize) -> Self {
        Self { host, is_stopped: false, follows_host: false }
    }

    /// Keeps the command still for as long as the host is, and returns whether it has just stopped for another reason.
    pub(crate) fn update(&mut self, command: isize) -> bool {
        let change = sys::has_stopped(command);
        self.is_stopped = change.unwrap_or(self.is_stopped);
        let is_news = change == Some(true) && !self.follows_host;
        match self.host_is_stopped() {
            true if !self.is_stopped => {
                sys::kill(-command, sys::SIGSTOP);
                self.follows_host = true;
            }
            false if self.follows_host => {
                sys::kill(-command, sys::SIGCONT);
                self.follows_host = false;
            }
            _ => {}
        }
        is_news
    }

    fn host_is_stopped(&self) -> bool {
        let mut stat = [0; 64];
        sys::read_start(self.host, &mut stat);
        // The state follows the name, which is in parentheses and may hold more of them.
        stat.iter().rposition(|&byte| byte == b')').and_then(|end| stat.get(end + 2)) == Some(&b'T')
    }
}
