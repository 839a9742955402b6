//! Waiting for children, with a limit on how long they may be silent.

use std::fmt;
use std::process::ExitStatus;
use std::slice;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::event::poll;
use rustix::io::retry_on_intr;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::process::{Child, EXIT_POLL, Event};

/// How long the other children have to say what they saw, after one has failed.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// The longest sleep between two looks at the alarm and at the processes. It is long, because a
/// benchmark's children may need every core.
const LONGEST_SLEEP: Duration = Duration::from_millis(500);

/// A reason from elsewhere to stop waiting.
pub type Alarm = Arc<OnceLock<String>>;

/// Why a wait has failed. A number is the index of a child among those that were watched.
pub enum Fault {
    /// The child has reported this error.
    Failed(usize, String),
    /// The child has crashed, or has exited before it had done what was awaited.
    Died(usize, ExitStatus),
    /// No child has reported anything for so long.
    Stalled(Duration),
    Alarm(String),
}

impl Fault {
    pub fn child(&self) -> Option<usize> {
        match self {
            Self::Failed(index, _) | Self::Died(index, _) => Some(*index),
            Self::Stalled(_) | Self::Alarm(_) => None,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(_, reason) | Self::Alarm(reason) => f.write_str(reason),
            Self::Died(_, status) => write!(f, "the process died ({status})"),
            Self::Stalled(time) => {
                write!(f, "no progress for {} s (see --timeout)", time.as_secs())
            }
        }
    }
}

/// Waits until each of `children` is ready, and returns what went wrong instead, earliest first.
/// Any report from any of them gives them all another `patience`.
pub fn watch(
    children: &mut [Child],
    is_ready: fn(&Child) -> bool,
    patience: Duration,
    alarm: &Alarm,
) -> Result<Vec<Fault>> {
    let mut faults: Vec<Fault> = Vec::new();
    let mut deadline = Instant::now() + patience;
    loop {
        let mut has_news = false;
        for (index, child) in children.iter_mut().enumerate() {
            let has_failed = faults.iter().any(|fault| fault.child() == Some(index));
            let Some(event) = child.next_event()? else { continue };
            has_news = true;
            match event {
                _ if has_failed => {}
                Event::Progress if faults.is_empty() => deadline = Instant::now() + patience,
                Event::Progress => {}
                Event::Failed(reason) => faults.push(Fault::Failed(index, reason)),
                Event::Ended(status)
                    if status.success() && child.has_result() && is_ready(child) => {}
                Event::Ended(status) => faults.push(Fault::Died(index, status)),
            }
        }
        let is_over = match faults.len() {
            0 => children.iter().all(is_ready),
            failed => failed == children.len() || children.iter().all(Child::has_ended),
        };
        if !faults.is_empty() {
            deadline = deadline.min(Instant::now() + LAST_WORDS);
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if is_over || (left.is_zero() && !faults.is_empty()) {
            return Ok(faults);
        }
        if has_news {
            continue;
        }
        match alarm.get().filter(|_| faults.is_empty()) {
            Some(reason) => return Ok(vec![Fault::Alarm(reason.clone())]),
            None if left.is_zero() => return Ok(vec![Fault::Stalled(patience)]),
            None => sleep(children, left)?,
        }
    }
}

/// Sleeps until a child may have news, for at most `time`.
fn sleep(children: &[Child], time: Duration) -> Result<()> {
    let living = || children.iter().filter(|child| !child.has_ended());
    let is_any_exiting = living().any(|child| child.is_socket_closed);
    let time = time.min(if is_any_exiting { EXIT_POLL } else { LONGEST_SLEEP }).try_into()?;
    let mut sockets: Vec<_> = living().filter_map(Child::poll_fd).collect();
    retry_on_intr(|| poll(&mut sockets, Some(&time)))?;
    Ok(())
}

impl Child {
    /// Sends a request, and waits for the answer.
    pub fn ask<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        patience: Duration,
    ) -> Result<T> {
        self.tell(request)?;
        self.hear(patience)
    }

    /// Waits for an answer. It fails if the child fails, dies, or is silent for `patience`.
    pub fn hear<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T> {
        match self.wait(Self::has_answer, patience)? {
            Some(fault) => bail!("{fault}"),
            None => self.take_answer(),
        }
    }

    /// Like [`watch`], for this child alone.
    pub fn wait(
        &mut self,
        is_ready: fn(&Self) -> bool,
        patience: Duration,
    ) -> Result<Option<Fault>> {
        Ok(watch(slice::from_mut(self), is_ready, patience, &Alarm::default())?.pop())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn shell(script: &str) -> Child {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Child::spawn(command).unwrap()
    }

    #[test]
    fn an_answer_comes_after_all_that_was_printed_before_it() {
        let mut child = shell(r#"echo early; seq 50000 >&2; echo '{"Answer":7}'; read end <&1"#);
        assert_eq!(child.hear::<u8>(PATIENCE).unwrap(), 7);
        let log = child.log();
        assert_eq!(log.len(), 50_001);
        assert!(log.contains(&"early".into()));
    }

    #[test]
    fn a_line_on_stdout_does_not_cut_one_on_stderr() {
        let mut child = shell(r#"printf half >&2; echo whole; echo '{"Answer":7}'; read end <&1"#);
        assert_eq!(child.hear::<u8>(PATIENCE).unwrap(), 7);
        assert_eq!(child.log(), ["whole", "half"]);
    }

    #[test]
    fn a_death_is_seen_though_another_process_holds_the_socket_and_the_pipe() {
        // The process that is left behind ends when the socket is closed.
        let mut child = shell(r#"(read end <&1) & echo '{"Progress":"loading"}'; exit 3"#);
        let fault = child.wait(Child::has_ended, PATIENCE).unwrap().unwrap();
        assert_eq!(fault.to_string(), "the process died (exit status: 3)");
        assert_eq!(child.take_progress().unwrap(), Some("loading".to_owned()));
    }

    #[test]
    fn a_child_that_prints_without_end_has_still_stalled() {
        let mut child = shell("exec yes noise >&2");
        let fault = child.wait(Child::has_answer, Duration::from_millis(20)).unwrap();
        assert!(matches!(fault, Some(Fault::Stalled(_))));
    }
}
