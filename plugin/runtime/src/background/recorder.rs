//! Leaves snapshots in `WEFT_STATUS_DIR`, for the time after the job has died.
//!
//! A hung job most often ends by a signal, with no call that would announce its end. So a long
//! stall is saved while it lasts, and its file is removed if the stall ends well. The folder may be
//! on a file system that hangs, so only the recorder's own thread touches it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::Duration;

use weft_status::{Occasion, Saved, Snapshot, check_file_size};

/// A stall is saved once it has lasted this long.
const LONG_STALL_MS: u64 = 10_000;
/// How long a process that may be about to die waits for its file.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many changes may wait for a folder that is slow.
const BACKLOG: usize = 4;

/// A request to save a snapshot, or with `None` only to remove the file of a stall. The recorder's
/// thread drops the sender when it has done that.
type Change = (Option<Box<Snapshot>>, SyncSender<()>);

pub(super) struct Recorder {
    changes: SyncSender<Change>,
    /// The latest snapshot of a long stall, and the length of that stall when it was last saved.
    stall: Option<(Snapshot, u64)>,
    /// Whether a snapshot of an error, an abort or an exit has been saved. Such a file is never
    /// removed.
    has_saved: bool,
}

/// A change to the folder that is under way.
pub(super) struct Pending(Receiver<()>);

impl Pending {
    pub fn wait(self) {
        if self.0.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            log::info!("WEFT_STATUS_DIR has not taken the snapshot in {PATIENCE:?}");
        }
    }
}

impl Recorder {
    /// Starts the recorder's thread, which ends after the recorder has been dropped.
    pub fn start(folder: PathBuf) -> Option<Self> {
        let (changes, queue) = mpsc::sync_channel(BACKLOG);
        let thread = thread::Builder::new().name("weft-recorder".to_owned());
        let started = thread.spawn(move || work(&folder, queue));
        started.inspect_err(|error| log::warn!("cannot save snapshots: {error}")).ok()?;
        Some(Self { changes, stall: None, has_saved: false })
    }

    /// Looks at each routine snapshot, and saves it if it shows a long stall. A stall is saved
    /// again only when its age has doubled, so that thousands of ranks are no load on the folder.
    pub fn follow(&mut self, snapshot: Snapshot) -> Option<Pending> {
        let longest = snapshot.longest_wait_ms().filter(|&age| age >= LONG_STALL_MS);
        match (longest, self.stall.as_ref().map(|&(_, saved)| saved)) {
            (None, Some(_)) if !snapshot.is_busy() => {
                self.stall = None;
                self.send(None)
            }
            (None, _) => None,
            (Some(age), Some(saved)) if (saved..2 * saved).contains(&age) => {
                self.stall = Some((snapshot, saved));
                None
            }
            (Some(age), _) => {
                self.stall = Some((snapshot.clone(), age));
                self.send(Some(Snapshot { saved_on: Some(Occasion::Stall), ..snapshot }))
            }
        }
    }

    /// Saves `snapshot` for good. If a long stall has ended in an error, the ports are saved as
    /// they were during the stall, since a connection that has failed no longer says what it waited
    /// for.
    pub fn save(&mut self, mut snapshot: Snapshot, occasion: Occasion) -> Option<Pending> {
        // An exit does not replace an earlier file, since by then the process has closed what
        // explains its trouble.
        if std::mem::replace(&mut self.has_saved, true) && occasion == Occasion::Exit {
            return None;
        }
        if let Some((stalled, _)) = self.stall.as_ref().filter(|_| occasion == Occasion::Error) {
            for now in std::mem::replace(&mut snapshot.ports, stalled.ports.clone()) {
                match snapshot.ports.iter_mut().find(|then| then.id == now.id) {
                    Some(then) => (then.state, then.error) = (now.state, now.error),
                    None => snapshot.ports.push(now),
                }
            }
        }
        self.send(Some(Snapshot { saved_on: Some(occasion), ..snapshot }))
    }

    fn send(&self, snapshot: Option<Snapshot>) -> Option<Pending> {
        let (done, pending) = mpsc::sync_channel(0);
        self.changes.try_send((snapshot.map(Box::new), done)).ok().map(|()| Pending(pending))
    }
}

fn work(folder: &Path, changes: Receiver<Change>) {
    let usable = fs::create_dir_all(folder)
        .and_then(|()| Ok(rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?));
    if let Err(error) = usable {
        log::warn!("cannot save snapshots in WEFT_STATUS_DIR, {}: {error}", folder.display());
    }
    let mut stall_file = None;
    for (snapshot, _done) in changes {
        let Some(snapshot) = snapshot else {
            stall_file.take().map(fs::remove_file);
            continue;
        };
        let path = folder.join(file_name(&snapshot));
        match write(&path, &snapshot) {
            Ok(()) if snapshot.saved_on == Some(Occasion::Stall) => stall_file = Some(path),
            Ok(()) => {
                stall_file.take().map(fs::remove_file);
                log::info!("saved a snapshot for `weft status` as {}", path.display());
            }
            // This is logged at INFO, because NCCL would give a warning as the cause of the job's
            // error.
            Err(error) => log::info!("cannot save {}: {error}", path.display()),
        }
    }
}

/// A file name that no other process has, not even one of a later attempt in a container with the
/// same ids.
fn file_name(snapshot: &Snapshot) -> String {
    let host = snapshot.host.replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "_");
    let rank = snapshot.rank.map(|rank| format!("rank-{rank}.")).unwrap_or_default();
    let stall = if snapshot.saved_on == Some(Occasion::Stall) { ".stall" } else { "" };
    format!("weft.{rank}{host}.{}.{}{stall}.json", snapshot.own_pid, snapshot.started_unix_us)
}

/// Writes by renaming a draft, so that a reader finds the whole of the old file or of the new one.
fn write(path: &Path, snapshot: &Snapshot) -> io::Result<()> {
    let (bytes, draft) =
        (serde_json::to_vec(&Saved::from(snapshot))?, path.with_extension("draft"));
    check_file_size(bytes.len() as u64)?;
    let written = File::create_new(&draft).and_then(|mut file| file.write_all(&bytes));
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}

#[cfg(test)]
mod tests {
    use weft_status::{Port, PortState};

    use super::*;

    /// The snapshot of a process that has waited so many `seconds`. That number is its port's id
    /// too.
    fn waiting(seconds: u64) -> Snapshot {
        Snapshot {
            host: "../a".into(),
            rank: Some(3),
            ports: vec![Port { id: seconds, ..Port::default() }],
            signal_wait_ms: Some(1000 * seconds),
            ..Snapshot::default()
        }
    }

    /// Waits for the `pending` change, and gives the name of each file with the id of its port.
    fn files(folder: &Path, pending: Option<Pending>) -> Vec<(String, u64)> {
        pending.map(|pending| pending.0.recv());
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry.unwrap();
            let text = fs::read_to_string(entry.path()).unwrap();
            let saved: serde_json::Value = serde_json::from_str(&text).unwrap();
            let id = saved["processes"][0]["ports"][0]["id"].as_u64().unwrap();
            (entry.file_name().into_string().unwrap(), id)
        };
        let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(describe).collect();
        files.sort();
        files
    }

    const STALL: &str = "weft.rank-3.___a.0.0.stall.json";
    const LAST: &str = "weft.rank-3.___a.0.0.json";

    #[test]
    fn a_long_stall_is_saved_as_its_age_doubles_and_leaves_nothing_if_it_ends() {
        let folder = tempfile::tempdir().unwrap();
        let mut recorder = Recorder::start(folder.path().into()).unwrap();
        let mut follow = |snapshot| files(folder.path(), recorder.follow(snapshot));
        assert_eq!(follow(waiting(9)), []);
        for (seconds, saved) in [(10, 10), (19, 10), (20, 20), (39, 20), (11, 11)] {
            assert_eq!(follow(waiting(seconds)), [(STALL.to_owned(), saved)]);
        }
        let mut busy = waiting(0);
        busy.ports[0].state = PortState::Busy;
        assert_eq!(follow(busy), [(STALL.to_owned(), 11)]);
        assert_eq!(follow(waiting(0)), []);
    }

    #[test]
    fn an_exit_does_not_replace_the_snapshot_of_an_abort() {
        let folder = tempfile::tempdir().unwrap();
        let mut recorder = Recorder::start(folder.path().into()).unwrap();
        for (seconds, occasion) in [(5, Occasion::Abort), (0, Occasion::Exit)] {
            assert_eq!(
                files(folder.path(), recorder.save(waiting(seconds), occasion)),
                [(LAST.to_owned(), 5)]
            );
        }
    }

    #[test]
    fn an_error_that_ends_a_long_stall_keeps_its_cause() {
        let folder = tempfile::tempdir().unwrap();
        let (mut recorder, mut failed) =
            (Recorder::start(folder.path().into()).unwrap(), waiting(10));
        recorder.follow(waiting(10));
        failed.ports[0].error = Some("the cause".into());
        files(folder.path(), recorder.save(failed, Occasion::Error));
        assert!(fs::read_to_string(folder.path().join(LAST)).unwrap().contains("the cause"));
    }

    #[test]
    fn an_error_that_ends_a_long_stall_keeps_its_waits_and_its_file_stays() {
        let folder = tempfile::tempdir().unwrap();
        let mut recorder = Recorder::start(folder.path().into()).unwrap();
        for seconds in [10, 15] {
            recorder.follow(waiting(seconds));
        }
        let last = [(LAST.to_owned(), 15)];
        assert_eq!(files(folder.path(), recorder.save(waiting(0), Occasion::Error)), last);
        assert_eq!(files(folder.path(), recorder.follow(waiting(0))), last);
    }
}
