//! The end that watches one peer.
//!
//! The kernel's timeout cannot judge an outage: it counts from the last answer, and it retries ever
//! more rarely. So a connection is given up after a few seconds of silence and new ones are tried. The
//! peer is lost when a connect that began a whole timeout after the first unanswered probe fails.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::{Socket, TcpKeepalive};

use super::socket::{Greeting, greeting, socket};
use crate::fork::Uninherited;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The kernel ends a connection whose probes have been unanswered for this long.
const UNANSWERED: Duration = Duration::from_secs(3);
/// How long a connect may take before another replaces it.
const CONNECT_TIME: Duration = Duration::from_millis(2500);
/// The least time that a listener gets to answer. It is a little less than the time between checks.
const ANSWER_TIME: Duration = Duration::from_millis(900);
/// How long after a connect a reset means that the listener has gone, and a greeting may still come.
const GREETING_TIME: Duration = Duration::from_secs(4);
/// A longer gap between two checks means that the wait ended in between.
const PAUSE: Duration = Duration::from_millis(1900);
/// What is sent to a listener that has not greeted. Most programs that wait for their client to speak
/// first answer it or hang up. It is longer than the header that libfabric's own listener waits for.
const QUERY: &[u8] = b"Weft keepalive: is the process that listened at this address there?\r\n\r\n";

/// Why a peer is taken for dead.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Loss {
    Closed,
    /// Something else listens at its address.
    Replaced,
    Silent,
}

pub(super) struct Watch {
    address: SocketAddr,
    greeting: Greeting,
    connection: Option<Connection>,
    last_check: Instant,
    /// Whether the kernel sends probes, which it does only while the peer is awaited.
    is_probing: bool,
    /// When the present run of unanswered probes began, or a little later.
    silent_since: Option<Instant>,
    /// Set when the peer's end closed while nobody waited, which a proxy may do to an idle
    /// connection. Only a greeting then shows that the peer still lives.
    needs_greeting: bool,
}

struct Connection {
    socket: Uninherited<Socket>,
    started: Instant,
    was_up: bool,
    was_queried: bool,
    /// How many bytes of the greeting have come.
    greeted: usize,
}

/// What a connection shows.
enum State {
    Connecting,
    Up,
    WrongGreeting,
    Closed,
    Refused,
    Reset,
    /// It timed out, or there is no route.
    Unanswered,
}

impl Watch {
    pub fn new(identity: u64, address: SocketAddr, now: Instant) -> Self {
        Self {
            address,
            greeting: greeting(identity),
            connection: None,
            last_check: now,
            is_probing: true,
            silent_since: None,
            needs_greeting: false,
        }
    }

    pub fn check(&mut self, now: Instant, timeout: Duration) -> Result<(), Loss> {
        if now - std::mem::replace(&mut self.last_check, now) > PAUSE {
            self.resume()?;
        }
        self.judge(now, timeout)?;
        if self.connection.is_none() {
            // Without a descriptor we cannot ask, and so know of no silence.
            let Ok(socket) = socket(self.address) else {
                self.silent_since = None;
                return Ok(());
            };
            let socket = Uninherited::new(socket);
            // A connect that fails at once, for want of a route, leaves a socket that is never up.
            let connected =
                start_probing(&socket).and_then(|()| socket.connect(&self.address.into()));
            if connected.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
                return Err(Loss::Closed);
            }
            self.connection = Some(Connection::new(socket, now));
            self.judge(now, timeout)?;
        }
        Ok(())
    }

    pub fn stop_probing_if_idle(&mut self, now: Instant) {
        if self.is_probing && now - self.last_check > PAUSE {
            self.is_probing = false;
            self.connection.iter().for_each(|it| _ = it.socket.set_keepalive(false));
        }
    }

    /// Begins a new wait. What the network did while nobody waited says nothing of now.
    fn resume(&mut self) -> Result<(), Loss> {
        (self.silent_since, self.is_probing) = (None, true);
        let Some(mut connection) = self.connection.take() else { return Ok(()) };
        match connection.state(&self.greeting) {
            State::WrongGreeting => return Err(Loss::Replaced),
            State::Closed => self.needs_greeting = true,
            State::Up if start_probing(&connection.socket).is_ok() => {
                self.connection = Some(connection);
            }
            _ => {}
        }
        Ok(())
    }

    /// Looks at the connection, and drops it if a new one should be tried.
    fn judge(&mut self, now: Instant, timeout: Duration) -> Result<(), Loss> {
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let (state, age) = (connection.state(&self.greeting), now - connection.started);
        let is_greeted = connection.greeted == self.greeting.len();
        let keep = match state {
            State::WrongGreeting => return Err(Loss::Replaced),
            State::Closed | State::Refused => return Err(Loss::Closed),
            State::Reset if !is_greeted && age < GREETING_TIME => return Err(Loss::Closed),
            // A firewall may have sent the reset. If the peer is gone, the next connect is refused.
            State::Reset => false,
            State::Up => {
                self.silent_since = None;
                self.needs_greeting &= !is_greeted;
                if self.needs_greeting && age >= GREETING_TIME {
                    return Err(Loss::Closed);
                }
                if !is_greeted && age >= ANSWER_TIME {
                    connection.query();
                }
                true
            }
            State::Unanswered if connection.was_up => {
                self.silent_since = Some(now - UNANSWERED);
                false
            }
            State::Connecting | State::Unanswered => {
                let deadline = *self.silent_since.get_or_insert(connection.started) + timeout;
                let is_last = connection.started >= deadline;
                if is_last && age >= ANSWER_TIME {
                    return Err(Loss::Silent);
                }
                is_last || (now < deadline && age < CONNECT_TIME)
            }
        };
        if !keep {
            self.connection = None;
        }
        Ok(())
    }
}

impl Connection {
    fn new(socket: Uninherited<Socket>, started: Instant) -> Self {
        Self { socket, started, was_up: false, was_queried: false, greeted: 0 }
    }

    fn state(&mut self, greeting: &Greeting) -> State {
        let mut bytes = Greeting::default();
        // The loop ends, since any byte past the greeting makes it a wrong greeting.
        loop {
            return match (&*self.socket).read(&mut bytes).map_err(|error| error.kind()) {
                Ok(0) if self.was_closed_by_the_peer() => State::Closed,
                Ok(0) => State::Unanswered,
                Ok(len) if greeting[self.greeted..].starts_with(&bytes[..len]) => {
                    (self.greeted, self.was_up) = (self.greeted + len, true);
                    continue;
                }
                Ok(_) => State::WrongGreeting,
                Err(ErrorKind::WouldBlock) => {
                    self.was_up = self.was_up || self.socket.peer_addr().is_ok();
                    if self.was_up { State::Up } else { State::Connecting }
                }
                Err(ErrorKind::ConnectionRefused) => State::Refused,
                Err(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => State::Reset,
                Err(_) => State::Unanswered,
            };
        }
    }

    /// Tells the peer's close from a failure whose error a send has consumed, since both read as empty.
    /// After a close the socket is still connected, or has a later error that reads do not consume.
    fn was_closed_by_the_peer(&self) -> bool {
        self.socket.peer_addr().is_ok() || self.socket.take_error().is_ok_and(|it| it.is_some())
    }

    fn query(&mut self) {
        if !std::mem::replace(&mut self.was_queried, true) {
            let _ = self.socket.send_with_flags(QUERY, libc::MSG_NOSIGNAL);
        }
    }
}

fn start_probing(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_user_timeout(Some(PROBE_INTERVAL + UNANSWERED))?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(PROBE_INTERVAL).with_interval(PROBE_INTERVAL),
    )
}

#[cfg(test)]
mod tests;
