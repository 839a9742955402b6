//! Finds the processes of this host, and gets a fresh snapshot of each.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use weft_status::{Error, Reader, Snapshot, unix_us};

use super::summary::mark_slow_lanes;
use super::survey::Unread;

pub const PROCFS: &str = "/proc";
/// How long the processes have to answer, all together. After that, an older snapshot is shown.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(25);

/// A snapshot, and the board that it was read from.
pub type Answer = (Snapshot, Reader);

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Lists the ids of the host's processes, in ascending order.
pub fn pids(procfs: &Path) -> Result<Vec<u32>> {
    let entries =
        fs::read_dir(procfs).with_context(|| format!("cannot list {}", procfs.display()))?;
    let mut pids: Vec<u32> =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    pids.sort_unstable();
    Ok(pids)
}

/// Gives a snapshot of each of the processes `pids`, or the reason why it could not be read.
pub fn some(pids: &BTreeSet<u32>) -> impl Iterator<Item = (u32, Result<Snapshot, Error>)> {
    let answers = ask(PROCFS.as_ref(), pids.iter().copied());
    answers.map(|(pid, answer)| (pid, answer.map(|(snapshot, _)| snapshot)))
}

/// Asks all processes before it waits for any, so that their snapshots are of about one moment.
fn ask(
    procfs: &Path,
    pids: impl IntoIterator<Item = u32>,
) -> impl Iterator<Item = (u32, Result<Answer, Error>)> {
    let questions = Vec::from_iter(pids.into_iter().map(|pid| (pid, Question::put(procfs, pid))));
    questions.into_iter().map(|(pid, question)| (pid, question.and_then(Question::answer)))
}

/// Gives a snapshot of each process that runs Weft, or the reason why it could not be read.
pub fn all(procfs: &Path) -> Result<(Vec<Answer>, Vec<Unread>)> {
    let (mut answers, mut unread) = (Vec::new(), Vec::new());
    for (pid, answer) in ask(procfs, pids(procfs)?) {
        match answer {
            Ok(answer) => answers.push(answer),
            Err(Error::Gone | Error::Absent) => {}
            Err(Error::Forbidden) if !Reader::runs_weft(procfs, pid) => {}
            Err(error) => {
                let host = host_name();
                let text = format!("{host} process {pid} {error}");
                unread.push(Unread { host: Some(host), pid: Some(pid), text });
            }
        }
    }
    Ok((answers, unread))
}

struct Question<'a> {
    procfs: &'a Path,
    pid: u32,
    reader: Reader,
    asked_unix_us: u64,
    deadline: Instant,
}

impl<'a> Question<'a> {
    fn put(procfs: &'a Path, pid: u32) -> Result<Self, Error> {
        let (reader, asked_unix_us) = (Reader::open_in(procfs, pid)?, unix_us());
        reader.ask()?;
        let patience = if reader.is_stopped { Duration::ZERO } else { PATIENCE };
        Ok(Self { procfs, pid, reader, asked_unix_us, deadline: Instant::now() + patience })
    }

    fn answer(self) -> Result<Answer, Error> {
        let is_new = |snapshot: &Snapshot| snapshot.taken_unix_us >= self.asked_unix_us;
        let mut snapshot = loop {
            match self.reader.read()? {
                Some(snapshot) if is_new(&snapshot) && !snapshot.is_busy() => break snapshot,
                latest if Instant::now() >= self.deadline => {
                    // A process that has ended since it was asked is not silent.
                    Reader::open_in(self.procfs, self.pid)?;
                    break latest.ok_or(Error::Silent)?;
                }
                _ => self.reader.ask()?,
            }
            thread::sleep(PAUSE);
        };
        snapshot.ports.iter_mut().flat_map(|port| &mut port.peers).for_each(mark_slow_lanes);
        (snapshot.pid, snapshot.stopped) = (self.pid, self.reader.is_stopped);
        snapshot.age_ms = unix_us().saturating_sub(snapshot.taken_unix_us) / 1000;
        // A large job may pause between snapshots for longer than we wait. Its `rest_ms` is only an
        // estimate, so it counts as silent after twice that time.
        let is_overdue = snapshot.age_ms / 2 > snapshot.rest_ms;
        snapshot.silent = !snapshot.stopped && !is_new(&snapshot) && is_overdue;
        Ok((snapshot, self.reader))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_ends_after_the_question_is_not_called_frozen() {
        let board = weft_status::Board::open().unwrap();
        board.post(&Snapshot::default()).unwrap();
        let question = Question::put(PROCFS.as_ref(), std::process::id()).unwrap();
        let emptied = tempfile::tempdir().unwrap();
        let answer =
            Question { procfs: emptied.path(), deadline: Instant::now(), ..question }.answer();
        assert!(matches!(answer, Err(Error::Gone)));
    }
}
