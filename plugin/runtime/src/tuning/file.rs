//! Reading `WEFT_TUNER_FILE`.

use std::path::Path;
use std::{fs, io};

use weft_settings::Settings;
use weft_tuner::{Rule, TunerFile};

/// The largest tuner file that is read. A thousand rules take a tenth of this.
const MAX_BYTES: u64 = 1 << 20;

/// Reads the tuner file, if the settings name one. An error must stop the job.
pub(crate) fn read(settings: &Settings) -> Result<Option<TunerFile>, String> {
    let Some(path) = &settings.tuner_file else { return Ok(None) };
    let setting = format!("WEFT_TUNER_FILE={}", path.display());
    let bytes = bytes(path).map_err(|error| format!("cannot read {setting}: {error}"))?;
    TunerFile::parse(&bytes).map(Some).map_err(|bad| format!("{setting}, {bad}"))
}

fn bytes(path: &Path) -> io::Result<Vec<u8>> {
    // A pipe or a device might never end.
    match fs::metadata(path)? {
        file if !file.is_file() => Err(io::Error::other("it is not a regular file")),
        file if file.len() > MAX_BYTES => Err(io::Error::other("it is larger than 1 MiB")),
        _ => fs::read(path),
    }
}

/// A checksum that is equal for equal rules, however they were written. It is `None` if there are
/// no rules.
pub(super) fn digest<'a>(rules: impl IntoIterator<Item = &'a Rule>) -> Option<u32> {
    let text: String = rules.into_iter().map(|rule| format!("{rule}\n")).collect();
    (!text.is_empty()).then(|| crc32fast::hash(text.as_bytes()))
}
