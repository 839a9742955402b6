//! The counters that the EFA driver keeps in sysfs. They count every user of a NIC.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use weft_topology::Host;

use crate::status::metrics::{Labels, Metrics};

/// The counters that are exported without `--all-counters`. Older drivers lack the last four.
const TELLING: [(&str, &str); 7] = [
    ("tx_bytes", "Bytes that the NIC has sent"),
    ("rx_bytes", "Bytes that the NIC has received"),
    ("rx_drops", "Packets that the NIC has received and then dropped"),
    ("retrans_bytes", "Bytes that the NIC has sent again"),
    ("retrans_timeout_events", "Times that traffic has timed out and changed its path"),
    ("unresponsive_remote_events", "Times that a remote NIC has not answered"),
    ("impaired_remote_conn_events", "Times that a connection has been slowed as impaired"),
];
/// The one file in `hw_counters` that is a setting and not a counter.
const LIFESPAN: &str = "lifespan";

pub struct Hardware {
    class: PathBuf,
    exports_all: bool,
    /// How many NICs the host should have. It shows those that were gone before the exporter started.
    expected: usize,
    /// Every NIC that has been seen. One that has vanished since is exported as down.
    nics: BTreeSet<String>,
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

/// The NICs that the instance type needs for its line rate, or those on the PCI bus if they are more.
fn expected_nics(host: &Host) -> usize {
    // The table says 1 of every other type, including those that have no EFA at all.
    let needed = Some(host.platform().full_nics).filter(|&count| count > 1);
    host.efa_devices().len().max(needed.unwrap_or(0))
}

impl Hardware {
    pub fn new(sysfs: PathBuf, exports_all: bool, expected: Option<usize>) -> Result<Self> {
        fs::read_dir(&sysfs).with_context(|| format!("cannot list {}", sysfs.display()))?;
        let expected = expected.unwrap_or_else(|| expected_nics(&Host::scan(&sysfs)));
        Ok(Self {
            class: sysfs.join("class/infiniband"),
            exports_all,
            expected,
            nics: BTreeSet::new(),
        })
    }

    pub fn nics(&self) -> impl Iterator<Item = &str> {
        self.nics.iter().map(String::as_str)
    }

    pub fn sample(&mut self, metrics: &mut Metrics) {
        let driver = |nic: &String| fs::read_link(self.class.join(nic).join("device/driver"));
        let efa =
            names_in(&self.class).filter(|nic| driver(nic).is_ok_and(|it| it.ends_with("efa")));
        self.nics.extend(efa);
        let missing = self.expected.saturating_sub(self.nics.len());
        let help = "EFA NICs that the host should have, and that the exporter has never seen";
        metrics.add("efa_missing_nics", help, &Labels::default(), missing as f64);
        for nic in &self.nics {
            let (port, labels) = (self.class.join(nic).join("ports/1"), Labels::of("nic", nic));
            let state = fs::read_to_string(port.join("state")).unwrap_or_default();
            let is_up = state.trim().ends_with(": ACTIVE");
            metrics.add(
                "efa_up",
                "Whether the NIC is there, and its port active",
                &labels,
                is_up.into(),
            );

            let counters = port.join("hw_counters");
            for name in names_in(&counters) {
                let Some(help) = self.help(&name) else { continue };
                let text = fs::read_to_string(counters.join(&name)).unwrap_or_default();
                if let Ok(count) = text.trim().parse::<u64>() {
                    metrics.add(&format!("efa_{name}_total"), help, &labels, count as f64);
                }
            }
        }
    }

    /// What a counter means, if it is to be exported.
    fn help(&self, name: &str) -> Option<&'static str> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let telling = TELLING.iter().find(|it| it.0 == name).map(|it| it.1);
        let is_wanted = self.exports_all && is_plain && name != LIFESPAN;
        telling.or(is_wanted.then_some("The EFA driver's counter of that name"))
    }
}
