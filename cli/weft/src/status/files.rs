//! Reads saved snapshots, and what `weft status --json` has printed on other hosts.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, bail, ensure};

use super::documents::parse;
use super::survey::Survey;
use crate::text::excerpt;

const MAX_FILE_BYTES: u64 = 1 << 30;
/// How many files are read at once. On a shared file system, most of the time goes in latency.
const READERS: usize = 16;

/// Reads and merges the files and folders at `paths`. A file that cannot be read becomes a finding,
/// and is an error only if no file can be read.
pub fn read(paths: &[&Path]) -> Result<Survey> {
    let mut files = Vec::new();
    for path in paths {
        files.extend(list(path).with_context(|| excerpt(&path.to_string_lossy()))?);
    }
    let parts: Vec<_> = thread::scope(|scope| {
        let shares = files.chunks(files.len().div_ceil(READERS));
        let read = |share: &[PathBuf]| Vec::from_iter(share.iter().map(|path| read_file(path)));
        let readers = Vec::from_iter(shares.map(|share| scope.spawn(move || read(share))));
        readers.into_iter().flat_map(|reader| reader.join().expect("it does not panic")).collect()
    });
    let mut surveys = Vec::new();
    let mut problems = Vec::new();
    for (path, (read, outcome)) in files.iter().zip(parts) {
        surveys.extend(read);
        problems.extend(outcome.err().map(|error| format!("{}: {error:#}", path.display())));
    }
    if let (true, Some(problem)) = (surveys.is_empty(), problems.first()) {
        bail!("{}", excerpt(problem));
    }
    surveys.extend(problems.into_iter().map(|problem| Survey::failed(None, problem)));
    Ok(Survey::merge(surveys))
}

/// The JSON files of a folder, or else the path itself.
fn list(path: &Path) -> Result<Vec<PathBuf>> {
    if path == Path::new("-") || !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let file = entry?.path();
        // Only regular files are read, since a pipe might never end.
        if file.extension().is_some_and(|it| it == "json") && file.is_file() {
            files.push(file);
        }
    }
    ensure!(
        !files.is_empty(),
        "it has no *.json file; a job leaves one in WEFT_STATUS_DIR only on an error, an abort or a long stall"
    );
    files.sort();
    Ok(files)
}

/// Gives the documents of a file that could be read, and what is wrong with the rest of it.
fn read_file(path: &Path) -> (Vec<Survey>, Result<()>) {
    let mut surveys = Vec::new();
    let outcome = load(path).and_then(|bytes| parse(&bytes, &mut surveys));
    (surveys, outcome)
}

fn load(path: &Path) -> Result<Vec<u8>> {
    let source: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path)?),
    };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {} GiB", MAX_FILE_BYTES >> 30);
    Ok(bytes)
}
