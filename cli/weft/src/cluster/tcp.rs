//! Connections to rank 0 over TCP.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::link::{HEARTBEAT, Streams};

const RETRY: Duration = Duration::from_millis(100);
/// How long one of a name's addresses may keep the others from being tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Listens on the address at which the other ranks look for `host`, and yields each connection.
pub fn listen(
    host: &str,
    port: u16,
    silence: Duration,
) -> Result<impl Iterator<Item = Streams> + use<>> {
    // A name may resolve to loopback here and to another address on other hosts. So unless `host`
    // is plainly loopback, rank 0 listens on every interface.
    let addresses: Vec<IpAddr> = match host.parse() {
        Ok(address) if IpAddr::is_loopback(&address) => vec![address],
        _ if host == "localhost" => vec![Ipv4Addr::LOCALHOST.into()],
        _ => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
    };
    let addresses: Vec<_> = addresses.into_iter().map(|address| (address, port).into()).collect();
    let listener = TcpListener::bind(&addresses[..]).with_context(|| {
        format!("cannot listen on port {port}; give another in --rendezvous-port")
    })?;
    // Thousands of ranks may call at once, and each takes descriptors.
    rustix::net::listen(&listener, i32::MAX)?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    let accept = move || listener.accept().and_then(|(socket, _)| streams(socket, silence));
    let attempts = std::iter::repeat_with(accept);
    Ok(attempts.filter_map(|attempt| attempt.inspect_err(|_| thread::sleep(RETRY)).ok()))
}

/// Connects to `address`. It tries again while the name is unknown or nothing listens, so that the
/// ranks may start in any order.
pub fn dial(address: impl ToSocketAddrs, patience: Duration) -> Result<TcpStream> {
    let since = Instant::now();
    loop {
        let mut failure = anyhow!("the name has no address");
        for address in address.to_socket_addrs().into_iter().flatten() {
            match TcpStream::connect_timeout(&address, patience.min(CONNECT_TIMEOUT)) {
                Ok(socket) => return Ok(socket),
                Err(error) => failure = error.into(),
            }
        }
        ensure!(since.elapsed() < patience, failure);
        thread::sleep(RETRY);
    }
}

pub fn streams(socket: TcpStream, silence: Duration) -> io::Result<Streams> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(silence))?;
    Ok(Streams {
        reader: Box::new(socket.try_clone()?),
        writer: Box::new(Writer(socket)),
        heartbeat: HEARTBEAT,
        silence,
    })
}

struct Writer(TcpStream);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}
