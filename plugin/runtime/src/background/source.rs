//! How a part of the runtime that is not a port gets into the snapshots.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use weft_status::{GdaComm, STALLED_AFTER, Snapshot};

use super::thread;
use crate::fork;
use crate::network::Network;

/// A guard that adds to every snapshot until it is dropped.
///
/// The source's function runs on the thread that takes the snapshot, and must not wait: it should
/// read atomics, or take a lock that is only held briefly. Making or dropping a source waits for
/// that thread, so neither may be done while holding a lock that the function takes.
#[must_use]
pub struct Source(Option<u64>);

impl Source {
    /// A source for a communicator of GPU-driven GIN. The `id` that `read` gives is replaced.
    pub fn gda(network: &Network, read: impl Fn() -> GdaComm + Send + 'static) -> Self {
        Self::new(network, move |id, snapshot| snapshot.gda.push(GdaComm { id, ..read() }))
    }

    /// A source for a mover, which applies GIN's signals to GPU memory. `waited` gives the age of
    /// the mover's unfinished batch, if there is one.
    pub fn signals(
        network: &Network,
        waited: impl Fn() -> Option<Duration> + Send + 'static,
    ) -> Self {
        Self::new(network, move |_, snapshot| {
            let stalled = waited().filter(|&waited| waited >= STALLED_AFTER);
            let milliseconds = stalled.map(|waited| waited.as_millis() as u64);
            snapshot.signal_wait_ms = snapshot.signal_wait_ms.max(milliseconds);
        })
    }

    /// A source that calls `report` with its own number and the snapshot. Status never fails a job,
    /// so this cannot fail.
    pub(crate) fn new(
        network: &Network,
        report: impl Fn(u64, &mut Snapshot) + Send + 'static,
    ) -> Self {
        static SOURCES: AtomicU64 = AtomicU64::new(0);
        if network.settings.disable_status {
            return Self(None);
        }
        let number = SOURCES.fetch_add(1, Ordering::Relaxed);
        let report = Box::new(move |snapshot: &mut Snapshot| report(number, snapshot));
        let added = thread::extend(network, |watched| _ = watched.reports.insert(number, report));
        Self(added.ok().map(|()| number))
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if let Some(number) = self.0.filter(|_| !fork::is_child()) {
            thread::release(|watched| watched.reports.remove(&number));
        }
    }
}

#[cfg(test)]
mod tests {
    use weft_settings::Settings;
    use weft_status::Reader;

    use super::*;

    fn await_snapshot(reader: &Reader, is_it: impl Fn(&Snapshot) -> bool) -> Snapshot {
        let read = |_| {
            reader.ask().unwrap();
            std::thread::sleep(Duration::from_millis(10));
            reader.read().unwrap().filter(&is_it)
        };
        (0..6000).find_map(read).expect("no such snapshot in a minute")
    }

    #[test]
    fn sources_are_in_the_snapshots_until_they_are_dropped() {
        let network = Network::placeholder(Settings::default(), "none is needed");
        let gda = |rank| Source::gda(&network, move || GdaComm { rank, ..GdaComm::default() });
        let signals = |ms| Source::signals(&network, move || Some(Duration::from_millis(ms)));
        let (_kept, dropped) = ([gda(1), signals(999)], [gda(2), signals(7000), signals(2000)]);

        let reader = Reader::open(std::process::id()).unwrap();
        let all = await_snapshot(&reader, |it| it.signal_wait_ms.is_some());
        assert_eq!((all.gda[0].rank, all.gda[1].rank, all.signal_wait_ms), (1, 2, Some(7000)));
        assert_ne!(all.gda[0].id, all.gda[1].id);
        drop(dropped);
        assert_eq!(await_snapshot(&reader, |it| it.signal_wait_ms.is_none()).gda, all.gda[..1]);
    }
}
