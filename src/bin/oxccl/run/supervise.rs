//! Runs the program as a child, and passes signals to it and its exit status back.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus};

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, sigset_t};
use rustix::process::{self, DumpableBehavior, Signal};

const AWAITED: [c_int; 8] = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

/// The program is killed if this process is.
pub fn start(mut command: Command) -> io::Result<Child> {
    let inherited = change_mask(libc::SIG_BLOCK, &set_of(&AWAITED));
    // Were it ignored, the exit status would be lost.
    reset(SIGCHLD);
    // SAFETY: the closure makes two system calls and allocates nothing, as it must after a fork.
    unsafe {
        command.pre_exec(move || {
            change_mask(libc::SIG_SETMASK, &inherited);
            Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    command.spawn()
}

/// Passes signals on until the program ends. `on_term` runs before the first SIGTERM goes on, or
/// after one has reached the program by another way.
pub fn wait(mut program: Child, on_term: impl FnOnce()) -> io::Result<ExitStatus> {
    let (awaited, mut on_term) = (set_of(&AWAITED), Some(on_term));
    let mut note_term = || on_term.take().into_iter().for_each(|on_term| on_term());
    loop {
        if let Some(status) = program.try_wait()? {
            if status.signal() == Some(SIGTERM) || is_pending(SIGTERM) {
                note_term();
            }
            return Ok(status);
        }
        // SAFETY: zeroes are a valid `siginfo_t`, and the pid is ours until it is reaped above.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            match libc::sigwaitinfo(&awaited, &mut info) {
                -1 | SIGCHLD => {}
                // A terminal's keys have reached the program already.
                SIGINT | SIGQUIT if info.si_code == libc::SI_KERNEL => {}
                signal => {
                    if signal == SIGTERM {
                        note_term();
                    }
                    libc::kill(program.id() as libc::pid_t, signal);
                }
            }
        }
    }
}

/// Dies of the signal that the program died of, or else returns its exit code.
pub fn end_as(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // Our core file would replace the program's.
    _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    reset(signal);
    change_mask(libc::SIG_UNBLOCK, &set_of(&[signal]));
    // SAFETY: the signal has no handler.
    unsafe { libc::raise(signal) };
    // The first process of a container cannot kill itself.
    ExitCode::from(128 + signal as u8)
}

fn is_pending(signal: c_int) -> bool {
    let mut pending = set_of(&[]);
    // SAFETY: both point to a valid set.
    unsafe { libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, signal) == 1 }
}

fn set_of(signals: &[c_int]) -> sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

/// Returns the mask as it was.
fn change_mask(how: c_int, set: &sigset_t) -> sigset_t {
    let mut old = *set;
    // SAFETY: both point to valid sets.
    unsafe { libc::pthread_sigmask(how, set, &mut old) };
    old
}

fn reset(signal: c_int) {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}
