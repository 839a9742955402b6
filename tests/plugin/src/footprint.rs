//! What a plugin could leave behind in its process.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::Rig;

/// How `/proc` names an open file of the emulated device.
const DEVICE_FILE: &str = "/memfd:efa-device";

/// The threads, descriptors and environment of this process at one moment.
#[derive(Debug)]
pub struct Footprint {
    resources: BTreeSet<String>,
    environment: BTreeSet<String>,
}

impl Footprint {
    /// The footprint now.
    pub fn take() -> Self {
        let entries = |folder| -> Vec<_> {
            let entries = fs::read_dir(folder).unwrap();
            entries.map(|entry| entry.unwrap().path()).collect()
        };
        let threads = entries("/proc/self/task").into_iter().filter_map(|path| {
            let name = fs::read_to_string(path.join("comm")).ok()?;
            Some(format!("{}: {}", path.display(), name.trim()))
        });
        // The descriptor through which the folder was listed is closed by now, so it is not
        // counted.
        let descriptors = entries("/proc/self/fd").into_iter().filter_map(|path| {
            let target = fs::read_link(&path).ok()?;
            Some(format!("{}: {}", path.display(), target.display()))
        });
        let variables = env::vars_os().map(|(name, value)| format!("{name:?}={value:?}"));
        Self { resources: threads.chain(descriptors).collect(), environment: variables.collect() }
    }

    /// The threads and descriptors that have been added since this footprint was taken.
    pub fn additions(&self) -> Vec<String> {
        let now = Self::take().resources;
        let mut added: Vec<_> = now.difference(&self.resources).cloned().collect();
        if !self.resources.iter().any(|resource| resource.contains(DEVICE_FILE)) {
            drop_what_the_provider_keeps(&mut added);
        }
        added
    }

    /// Checks that no thread or descriptor has been added since this footprint was taken.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        // The kernel lists a thread for a moment after it was joined.
        let start = Instant::now();
        while !self.additions().is_empty() && start.elapsed() < Duration::from_secs(1) {
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(self.additions(), [""; 0], "left behind");
    }

    /// Checks that no variable has been set, changed or removed since this footprint was taken.
    #[track_caller]
    pub fn assert_same_environment(&self) {
        let now = Self::take().environment;
        let changes: Vec<_> = now.symmetric_difference(&self.environment).collect();
        assert!(changes.is_empty(), "the environment changed: {changes:?}");
    }
}

/// Removes from `added` exactly the descriptors that libfabric's real EFA provider never closes.
/// The provider opens every NIC as libfabric starts, and keeps three descriptors for each until the
/// process exits. On the emulated device there is one socket too.
fn drop_what_the_provider_keeps(added: &mut Vec<String>) {
    let Rig::Efa { profile, .. } = Rig::current() else { return };
    let opened = added.iter().filter(|resource| resource.contains(DEVICE_FILE)).count();
    let nics = opened.min(profile.nics().len());
    let kept = [
        (DEVICE_FILE, nics),
        ("[eventfd]", nics),
        ("/dev/urandom", nics),
        ("socket:", nics.min(1)),
    ];
    for (kind, mut count) in kept {
        added.retain(|resource| {
            let is_kept = count > 0 && resource.contains(kind);
            count -= usize::from(is_kept);
            !is_kept
        });
    }
}
