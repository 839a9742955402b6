//! Connections to rank 0 through a shared folder, for hosts that need not reach each other by IP.
//!
//! A rank makes a subfolder, and each write is a numbered file in it, which appears by a rename
//! and is removed by its reader. An empty file ends the stream. Readers list the subfolder, because
//! an NFS client remembers that a name was missing until its folder is opened again.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::link::{HEARTBEAT, Streams};

const TO_LEADER: &str = "up";
const FROM_LEADER: &str = "down";

#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    /// The start of the names of this job's subfolders.
    prefix: String,
    poll: Duration,
    silence: Duration,
}

impl Folder {
    pub fn open(path: &Path, job: &str, ranks: usize, silence: Duration) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        // A folder that cannot be written would otherwise look like one that nobody came to.
        tempfile::tempfile_in(path)?;
        let job = job.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        // More ranks poll more slowly, so that the file server's load stays about the same.
        let poll = Duration::from_micros(500 * ranks.clamp(10, 4000) as u64);
        Ok(Self { path: path.into(), prefix: format!("weft-link-{job:.100}-"), poll, silence })
    }

    /// Yields a connection for each subfolder. One that an earlier run has left stays silent, and
    /// is then removed.
    pub fn listen(self) -> impl Iterator<Item = Streams> {
        let mut seen = HashSet::new();
        let scan = move || {
            thread::sleep(self.poll);
            let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
            let ours = entries.filter(|entry| {
                entry.file_name().to_string_lossy().starts_with(&self.prefix)
                    && entry.file_type().is_ok_and(|kind| kind.is_dir())
            });
            let new = ours.map(|entry| entry.path()).filter(|path| seen.insert(path.clone()));
            let connect = |path| self.streams(path, (TO_LEADER, FROM_LEADER), self.silence);
            new.map(connect).collect::<Vec<_>>()
        };
        std::iter::repeat_with(scan).flatten()
    }

    /// Makes a connection to rank 0, which must send its first byte within `patience`.
    pub fn dial(&self, patience: Duration) -> io::Result<Streams> {
        let subfolder = tempfile::Builder::new().prefix(&self.prefix).tempdir_in(&self.path)?;
        Ok(self.streams(subfolder.keep(), (FROM_LEADER, TO_LEADER), patience))
    }

    fn streams(
        &self,
        path: PathBuf,
        (incoming, outgoing): (&'static str, &'static str),
        patience: Duration,
    ) -> Streams {
        let subfolder = Arc::new(Subfolder(path));
        let files = |direction| Files { subfolder: subfolder.clone(), direction, count: 0 };
        let (poll, heartbeat) = (self.poll, HEARTBEAT.max(4 * self.poll));
        let silence = self.silence.max(4 * heartbeat);
        let reader = Reader { files: files(incoming), current: None, poll, patience, silence };
        Streams {
            reader: Box::new(reader),
            writer: Box::new(Writer(files(outgoing))),
            heartbeat,
            silence,
        }
    }
}

/// The folder of one connection. It is removed once either side has ended both streams.
struct Subfolder(PathBuf);

impl Drop for Subfolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// The files of one direction.
struct Files {
    subfolder: Arc<Subfolder>,
    direction: &'static str,
    count: u64,
}

impl Files {
    fn next_path(&self) -> PathBuf {
        self.subfolder.0.join(format!("{}-{}", self.direction, self.count))
    }
}

struct Writer(Files);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let path = self.0.next_path();
        let draft = path.with_extension("draft");
        fs::write(&draft, bytes)?;
        fs::rename(draft, path)?;
        self.0.count += 1;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.write(&[]);
    }
}

struct Reader {
    files: Files,
    current: Option<File>,
    poll: Duration,
    /// How long to wait for the next file. After the first file, this is `silence`.
    patience: Duration,
    silence: Duration,
}

impl Reader {
    fn await_file(&mut self) -> io::Result<File> {
        let (path, since) = (self.files.next_path(), Instant::now());
        let is_next = |entry: fs::DirEntry| {
            entry.path() == path && entry.file_type().is_ok_and(|kind| kind.is_file())
        };
        while !fs::read_dir(&self.files.subfolder.0)?.flatten().any(is_next) {
            if since.elapsed() > self.patience {
                return Err(ErrorKind::TimedOut.into());
            }
            thread::sleep(self.poll);
        }
        self.patience = self.silence;
        File::open(path)
    }
}

impl Read for Reader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if let Some(file) = &mut self.current {
            match file.read(bytes)? {
                0 => self.current = None,
                count => return Ok(count),
            }
            fs::remove_file(self.files.next_path())?;
            self.files.count += 1;
        }
        let file = self.await_file()?;
        self.current.insert(file).read(bytes)
    }
}
