//! Where the ranks run: both here, or one here and one under a `weft bench` on another host.
//!
//! Each side works out the whole run from its own command line. What the other side sends is only
//! compared with that, so it cannot make this side use any file, variable or size.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::child::Alarm;
use crate::cluster::dial;
use crate::ranks::Seat;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_MESSAGE_BYTES: u64 = 1 << 20;
/// How long a new connection has to say who it is, and how long a failing side has to say why.
const BRIEF: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Meeting {
    /// Wait for a `weft bench --connect` that has the same options. Paths, --env and --device may
    /// differ
    #[arg(long, value_name = "ADDRESS:PORT", conflicts_with = "connect")]
    listen: Option<String>,
    /// Run against a `weft bench --listen`, and print the figures
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
}

/// The first message in each direction.
#[derive(Serialize, Deserialize)]
struct Hello {
    weft_bench: String,
    /// The connecting side chooses it, and sends it first on each of its later connections.
    token: [u8; 16],
    /// The options that both sides must share, by the name of the flag.
    terms: Value,
}

/// The last message in each direction: what failed, if anything.
type Outcome = Result<(), String>;

pub struct Hosts(Option<Other>);

struct Other {
    control: TcpStream,
    /// Only the listening side has one.
    listener: Option<TcpListener>,
    token: [u8; 16],
    outcome: Receiver<Outcome>,
    alarm: Alarm,
    patience: Duration,
}

impl Hosts {
    /// Waits for the other host, if there is to be one, and fails unless it has the same `terms`.
    pub fn meet(meeting: &Meeting, terms: Value, patience: Duration) -> Result<Self> {
        let mut ours = Hello { weft_bench: VERSION.into(), token: [0; 16], terms };
        let (control, listener, theirs) = match (&meeting.listen, &meeting.connect) {
            (Some(address), _) => {
                let listener = TcpListener::bind(address);
                let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
                let (control, theirs) = await_hello(&listener)?;
                send(&control, &ours)?;
                listener.set_nonblocking(true)?;
                ours.token = theirs.token;
                (control, Some(listener), theirs)
            }
            (_, Some(address)) => {
                getrandom(&mut ours.token, GetRandomFlags::empty())?;
                // A wrong name is reported at once.
                let control = address.to_socket_addrs().map_err(Into::into);
                let control = control.and_then(|_| dial(address, patience));
                let control = control.with_context(|| format!("cannot connect to {address}"))?;
                let theirs = send(&control, &ours).and_then(|()| receive(&control, Some(patience)));
                let theirs =
                    theirs.with_context(|| format!("no `weft bench` answers at {address}"));
                (control, None, theirs?)
            }
            (None, None) => return Ok(Self(None)),
        };
        ours.check(&theirs)?;
        let alarm = Alarm::default();
        let outcome = await_outcome(control.try_clone()?, alarm.clone());
        Ok(Self(Some(Other { control, listener, token: ours.token, outcome, alarm, patience })))
    }

    pub fn count(&self) -> usize {
        1 + usize::from(self.0.is_some())
    }

    /// Whether this is the listening side. Rank 0, which does the timing, is then on the other
    /// host.
    pub fn is_listening(&self) -> bool {
        self.0.as_ref().is_some_and(|other| other.listener.is_some())
    }

    /// An alarm that is set when the other host fails or disconnects.
    pub fn alarm(&self) -> Alarm {
        self.0.as_ref().map(|other| other.alarm.clone()).unwrap_or_default()
    }

    /// The seats on this host for the next pair of ranks.
    pub fn seats(&self) -> Result<Vec<Seat>> {
        let Some(other) = &self.0 else {
            return Seat::pair();
        };
        Ok(vec![match &other.listener {
            Some(listener) => Seat { index: 1, socket: other.admit(listener)? },
            None => Seat { index: 0, socket: other.join().context("cannot reach the other host")? },
        }])
    }

    /// Tells the other host how the run went, and succeeds only if it went well on both.
    pub fn part<T>(&self, result: Result<T>) -> Result<T> {
        let Some(other) = &self.0 else {
            return result;
        };
        let ours: Outcome = result.as_ref().map(drop).map_err(|error| format!("{error:#}"));
        // If the other host is gone, the outcome that is awaited below says so.
        let _ = send(&other.control, &ours);
        let theirs = other.outcome.recv_timeout(if ours.is_ok() { other.patience } else { BRIEF });
        match (ours, theirs) {
            (Ok(()), Err(_)) => bail!("the other host did not finish (see --timeout)"),
            (Ok(()), Ok(Err(theirs))) => bail!(theirs),
            (Err(ours), Ok(Err(theirs))) if !ours.contains(&theirs) => bail!("{ours}\n{theirs}"),
            _ => result,
        }
    }
}

impl Other {
    fn join(&self) -> io::Result<TcpStream> {
        let mut socket = TcpStream::connect_timeout(&self.control.peer_addr()?, self.patience)?;
        socket.write_all(&self.token)?;
        Ok(socket)
    }

    /// Takes the next connection that has the token.
    fn admit(&self, listener: &TcpListener) -> Result<TcpStream> {
        let deadline = Instant::now() + self.patience;
        loop {
            match listener.accept() {
                Ok((mut socket, _)) => {
                    let mut token = [0; 16];
                    socket.set_read_timeout(Some(BRIEF))?;
                    if socket.read_exact(&mut token).is_ok() && token == self.token {
                        return Ok(socket);
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(RETRY),
                Err(error) => return Err(error.into()),
            }
            if let Some(reason) = self.alarm.get() {
                bail!("{reason}");
            }
            ensure!(Instant::now() < deadline, "the other host did not go on (see --timeout)");
        }
    }
}

impl Hello {
    fn check(&self, theirs: &Self) -> Result<()> {
        let version = crate::text::excerpt(&theirs.weft_bench);
        ensure!(
            theirs.weft_bench == VERSION,
            "this is weft {VERSION}, and the other host has {version}"
        );
        let terms = self.terms.as_object().into_iter().flatten();
        let differing = terms.filter(|(flag, ours)| theirs.terms[flag] != **ours);
        let lines = differing.map(|(flag, ours)| {
            format!("\n  --{flag} is {ours} here and {} there", theirs.terms[flag])
        });
        let lines: String = lines.collect();
        ensure!(lines.is_empty(), "the two hosts were given different options:{lines}");
        Ok(())
    }
}

/// Waits without a limit for a `weft bench --connect`, and ignores whatever else connects.
fn await_hello(listener: &TcpListener) -> Result<(TcpStream, Hello)> {
    eprintln!("Listening on {}", listener.local_addr()?);
    loop {
        let (control, from) = listener.accept()?;
        match receive(&control, Some(BRIEF)) {
            Ok(hello) => return Ok((control, hello)),
            Err(_) => eprintln!("Ignored {from}, which is no `weft bench --connect`"),
        }
    }
}

fn await_outcome(control: TcpStream, alarm: Alarm) -> Receiver<Outcome> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let outcome = match receive::<Outcome>(&control, None) {
            Ok(outcome) => outcome.map_err(|reason| {
                let lines: Vec<_> = reason.lines().map(crate::text::excerpt).collect();
                format!("on the other host: {}", lines.join("\n"))
            }),
            Err(_) => Err("the other host is gone".into()),
        };
        if let Err(reason) = &outcome {
            alarm.get_or_init(|| reason.clone());
        }
        sender.send(outcome)
    });
    receiver
}

fn send(mut control: &TcpStream, message: &impl Serialize) -> Result<()> {
    Ok(control.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Reads one message, and no byte beyond its line.
fn receive<T: DeserializeOwned>(control: &TcpStream, patience: Option<Duration>) -> Result<T> {
    control.set_read_timeout(patience)?;
    let mut line = String::new();
    BufReader::with_capacity(1, control.take(MAX_MESSAGE_BYTES)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
