//! Runs `weft exporter` for a made-up host, so that it sees no other job on this machine.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Child;

use rustix::process::{Signal, set_parent_process_death_signal};
use tempfile::TempDir;
use weft_profiles::Profile;

use super::*;

/// What the EFA driver has in a port's `hw_counters`.
const COUNTERS: &str = "lifespan tx_bytes tx_pkts rx_bytes rx_pkts rx_drops send_bytes send_wrs \
    recv_bytes recv_wrs rdma_read_wrs rdma_read_bytes rdma_read_wr_err rdma_read_resp_bytes \
    rdma_write_wrs rdma_write_bytes rdma_write_wr_err rdma_write_recv_bytes retrans_bytes retrans_pkts \
    retrans_timeout_events unresponsive_remote_events impaired_remote_conn_events";

/// A process that ends when this is dropped.
pub struct Server(pub Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Has `command` end with this thread, which a rank that fails leaves without dropping anything.
pub fn serve(command: &mut Command) -> Server {
    let bind = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: it makes one system call.
    Server(unsafe { command.pre_exec(bind) }.spawn().unwrap())
}

/// The exporter of a p5.
pub struct Exporter {
    pub server: Server,
    pub address: String,
    pub root: TempDir,
}

impl Exporter {
    pub fn start(pids: &[u32], flags: &[&str]) -> Self {
        Self::start_after(|_| {}, pids, flags)
    }

    /// Lets `change` alter the host's sysfs before the exporter starts.
    pub fn start_after(change: impl FnOnce(&Path), pids: &[u32], flags: &[&str]) -> Self {
        let (root, profile) = (tempfile::tempdir().unwrap(), Profile::named("p5").unwrap());
        let (procfs, sysfs) = (root.path().join("proc"), root.path().join("sys"));
        fs::create_dir(&procfs).unwrap();
        for pid in pids {
            symlink(format!("/proc/{pid}"), procfs.join(pid.to_string())).unwrap();
        }
        profile.write_sysfs(&sysfs).unwrap();
        for nic in profile.nics() {
            let folder = sysfs.join(format!("class/infiniband/{}/ports/1/hw_counters", nic.ibdev));
            fs::create_dir_all(&folder).unwrap();
            COUNTERS.split(' ').for_each(|name| fs::write(folder.join(name), "0\n").unwrap());
        }
        change(&sysfs);
        let mut command = Command::new(weft_status().get_program());
        command.args(["exporter", "--listen=127.0.0.1:0"]).args(flags).stderr(Stdio::piped());
        let mut server = serve(command.arg("--procfs").arg(procfs).arg("--sysfs").arg(sysfs));
        let mut line = String::new();
        BufReader::new(server.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        let address = line.split('/').nth(2).expect(&line).to_owned();
        Self { server, address, root }
    }

    /// The folder of the first NIC's port.
    pub fn port(&self) -> PathBuf {
        self.nic().join("ports/1")
    }

    /// The link to the first NIC.
    pub fn nic(&self) -> PathBuf {
        let name = &Profile::named("p5").unwrap().nics()[0].ibdev;
        self.root.path().join("sys/class/infiniband").join(name)
    }

    pub fn set_counter(&self, name: &str, value: u64) {
        let draft = self.port().join("draft");
        fs::write(&draft, format!("{value}\n")).unwrap();
        fs::rename(draft, self.port().join("hw_counters").join(name)).unwrap();
    }

    pub fn scrape(&self) -> String {
        get(&self.address, "/metrics").unwrap()
    }
}

/// The whole response to a `request`.
pub fn exchange(address: &str, request: &str) -> io::Result<String> {
    let (mut stream, mut response) = (TcpStream::connect(address)?, String::new());
    stream.write_all(request.as_bytes())?;
    stream.read_to_string(&mut response).map(|_| response)
}

/// The body, unless the server is not ready or refuses.
pub fn get(address: &str, path: &str) -> Option<String> {
    let response = exchange(address, &format!("GET {path} HTTP/1.0\r\n\r\n")).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    head.starts_with("HTTP/1.0 200 ").then(|| body.to_owned())
}

/// One of the files that the packages ship.
pub fn shipped(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../../packaging/monitoring", name].iter().collect()
}

/// Each query of the dashboard, as Grafana would send it for all hosts.
pub fn dashboard_queries() -> Vec<String> {
    let dashboard: Value =
        serde_json::from_slice(&fs::read(shipped("dashboard.json")).unwrap()).unwrap();
    let targets = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    queries.map(|it| it.replace("$instance", ".*").replace("$__rate_interval", "1m")).collect()
}
