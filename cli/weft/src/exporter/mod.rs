//! `weft exporter`: Prometheus metrics for a whole host.
//!
//! One thread takes a sample at a fixed interval, and each scrape gets the latest sample. So
//! scrapes put no load on a job or a NIC, and a job that ends between two scrapes is still counted.

mod efa;
mod gauges;
mod http;
#[cfg(test)]
mod tests;
mod totals;

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use tokio::sync::watch;
use weft_status::{Reader, unix_us};

use self::efa::Hardware;
use self::totals::Totals;
use crate::status::metrics::{Labels, Metrics};
use crate::status::{self, local};

#[derive(clap::Args)]
pub struct Options {
    /// The address at which to serve /metrics. Use 0.0.0.0 or [::] as the host to let other hosts
    /// scrape it
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:19464", value_parser = address)]
    listen: SocketAddr,
    /// How often the jobs and the NICs are read
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = status::interval)]
    interval: Duration,
    /// Export every hardware counter of each EFA NIC, and not only the seven most useful
    #[arg(long)]
    all_counters: bool,
    /// How many EFA NICs this host should have [default: those that its instance type needs for its
    /// line rate, or all on its PCI bus if they are more]
    #[arg(long, value_name = "N")]
    nics: Option<usize>,
    /// Where the host's /proc is mounted
    #[arg(long, value_name = "DIR", default_value = local::PROCFS)]
    procfs: PathBuf,
    /// Where the host's /sys is mounted [default: WEFT_SYSFS_ROOT, or /sys]
    #[arg(long, value_name = "DIR")]
    sysfs: Option<PathBuf>,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let wanted = "give a host and a port, such as 127.0.0.1:19464 or 0.0.0.0:19464";
    let mut found = text.to_socket_addrs().map_err(|error| format!("{error}; {wanted}"))?;
    found.next().ok_or_else(|| wanted.to_owned())
}

pub fn run(options: &Options) -> Result<()> {
    let listener = TcpListener::bind(options.listen)
        .with_context(|| format!("cannot listen on {}", options.listen))?;
    let sysfs = options.sysfs.clone().or(env::var_os("WEFT_SYSFS_ROOT").map(PathBuf::from));
    let mut sampler = Sampler {
        procfs: options.procfs.clone(),
        hardware: Hardware::new(
            sysfs.unwrap_or("/sys".into()),
            options.all_counters,
            options.nics,
        )?,
        totals: Totals::since(unix_us()),
        boards: Vec::new(),
    };
    let (samples, latest) = watch::channel(sampler.sample()?.encode()?);
    eprintln!("weft: serving http://{}/metrics", listener.local_addr()?);
    let server = thread::spawn(move || http::serve(listener, latest));

    let mut start = Instant::now();
    while !server.is_finished() {
        thread::sleep(options.interval.saturating_sub(start.elapsed()));
        start = Instant::now();
        // If sampling fails, the previous sample is still served, and its timestamp shows that it
        // is old.
        match sampler.sample().and_then(Metrics::encode) {
            Ok(text) => _ = samples.send_replace(text),
            Err(error) => eprintln!("weft: {error:#}"),
        }
    }
    server.join().expect("the server does not panic")
}

struct Sampler {
    procfs: PathBuf,
    hardware: Hardware,
    totals: Totals,
    /// The status boards of the last sample, with their process ids. A board that is kept open
    /// outlives its process, and then holds the final counts.
    boards: Vec<(u32, Reader)>,
}

impl Sampler {
    fn sample(&mut self) -> Result<Metrics> {
        let (answers, unread) = local::all(&self.procfs)?;
        for (pid, board) in self.boards.drain(..) {
            board.read().into_iter().flatten().for_each(|last| self.totals.add(pid, &last));
        }
        let mut processes = Vec::new();
        for (process, board) in answers {
            self.totals.add(process.pid, &process);
            self.boards.push((process.pid, board));
            processes.push(process);
        }
        let is_open = |pid| processes.iter().any(|process| process.pid == pid);
        self.totals.forget(|pid| !is_open(pid) && !self.procfs.join(pid.to_string()).exists());

        let mut metrics = Metrics::default();
        self.hardware.sample(&mut metrics);
        self.hardware.nics().for_each(|nic| _ = self.totals.admit(nic));
        self.totals.export(&mut metrics);
        gauges::of_host(&mut metrics, &processes, unread.len());
        gauges::of_nics(&mut metrics, &processes, &self.totals);
        let about =
            Labels::of("host", local::host_name()).and("version", env!("CARGO_PKG_VERSION"));
        metrics.add("exporter_info", "The host, and the release of the exporter", &about, 1.0);
        let (help, now) = ("When these figures were taken", unix_us() as f64 / 1e6);
        metrics.add("exporter_sample_timestamp_seconds", help, &Labels::default(), now);
        Ok(metrics)
    }
}
