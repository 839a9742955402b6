//! How the ranks find rank 0, and who is let in.
//!
//! Rank 0 speaks first, so that a rank sends nothing to another program that happens to hold the
//! port. The answer must repeat rank 0's random token, so that files from an earlier run are not
//! taken for a rank. These first messages must keep their form in every release, since `weft check`
//! has to meet a host before it can report that the host runs another release.

use std::sync::Arc;
use std::sync::mpsc::{self, SendError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::link::{Link, Message, Streams};
use super::loss::{LeaderLost, Loss};
use super::options::Options;
use super::peer::Peer;
use super::place::Place;
use super::tcp;
use crate::text::{excerpt, printable};

/// The range of the time after which a silent rank counts as dead.
const MIN_SILENCE: Duration = Duration::from_secs(3);
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// How many connections, beyond one for each rank, may be waiting to say who they are.
const MAX_STRANGERS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Greeting {
    weft_token: [u8; 16],
    host: String,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    weft_token: [u8; 16],
    host: String,
    rank: usize,
    size: usize,
    purpose: String,
}

/// The answer to a [`Hello`]. It comes when the meeting is over, unless it is a refusal.
type Admission = Result<(), String>;

pub(super) fn meet(
    place: &Place,
    options: &Options,
    purpose: &str,
    patience: Duration,
) -> Result<Vec<Peer>> {
    if place.size == 1 {
        return Ok(Vec::new());
    }
    let meeting = Meeting { place, purpose, patience };
    let silence = patience.clamp(MIN_SILENCE, MAX_SILENCE);
    if let Some(path) = &options.rendezvous {
        let site = || format!("cannot meet in {}", path.display());
        let folder = Folder::open(path, &place.job, place.size, silence).with_context(site)?;
        if place.rank == 0 {
            return meeting.lead(folder.listen());
        }
        return meeting.join(folder.dial(patience)?).with_context(site);
    }

    let (host, port) = place.leader_address(options.rendezvous_port)?;
    if place.rank == 0 {
        return meeting.lead(tcp::listen(host, port, silence)?);
    }
    let socket = tcp::dial((host, port), patience).context(meeting.absent_leader());
    let joined = socket.and_then(|socket| meeting.join(tcp::streams(socket, silence)?));
    joined.with_context(|| format!("cannot meet at {}, port {port}", printable(host)))
}

struct Meeting<'a> {
    place: &'a Place,
    purpose: &'a str,
    patience: Duration,
}

impl Meeting<'_> {
    fn lead(&self, callers: impl Iterator<Item = Streams> + Send + 'static) -> Result<Vec<Peer>> {
        let mut greeting = Greeting { weft_token: [0; 16], host: self.place.host.clone() };
        getrandom::fill(&mut greeting.weft_token).map_err(|error| anyhow!(error))?;
        let (sender, arrivals) = mpsc::channel();
        let (greeting, room) = (Arc::new(greeting), self.place.size + MAX_STRANGERS);
        thread::spawn(move || {
            // Each thread that greets a caller holds one reference, so the count limits those
            // threads.
            for streams in callers.filter(|_| Arc::strong_count(&greeting) <= room) {
                let (greeting, sender) = (greeting.clone(), sender.clone());
                let _ = thread::Builder::new().spawn(move || greet(streams, &greeting, &sender));
            }
        });

        let absent = |rank| Peer { host: self.place.host_of(rank), link: Err(Loss::NeverArrived) };
        let mut peers: Vec<Peer> = (1..self.place.size).map(absent).collect();
        let (since, mut awaited) = (Instant::now(), peers.len());
        while awaited > 0
            && let Some(left) = self.patience.checked_sub(since.elapsed())
            && let Ok((hello, link)) = arrivals.recv_timeout(left)
        {
            if let Some(reason) = self.objection(&hello, &peers) {
                eprintln!("weft: refused a process on {}: {reason}", excerpt(&hello.host));
                link.send(&Message::of(&Admission::Err(reason))?);
            } else {
                peers[hello.rank - 1] = Peer { host: Some(hello.host), link: Ok(link) };
                awaited -= 1;
            }
        }
        let welcome = Message::of(&Admission::Ok(()))?;
        peers.iter().for_each(|peer| peer.send(&welcome));
        Ok(peers)
    }

    fn objection(&self, hello: &Hello, peers: &[Peer]) -> Option<String> {
        let (rank, size) = (hello.rank, self.place.size);
        if hello.purpose != self.purpose {
            let theirs = excerpt(&hello.purpose);
            Some(format!("it runs `weft {theirs}`, and rank 0 runs `weft {}`", self.purpose))
        } else if hello.size != size || !(1..size).contains(&rank) {
            Some(format!("it is rank {rank} of {}, and rank 0 counts {size} ranks", hello.size))
        } else {
            peers[rank - 1].link.is_ok().then(|| format!("another process is rank {rank} too"))
        }
    }

    fn join(&self, streams: Streams) -> Result<Vec<Peer>> {
        let link = Link::open(streams)?;
        match self.introduce(&link) {
            Ok(host) => Ok(vec![Peer { host: Some(host), link: Ok(link) }]),
            Err(error) => {
                Link::close_all(vec![link]);
                Err(error)
            }
        }
    }

    /// Introduces this rank to rank 0. Returns the name of rank 0's host, once this rank has been
    /// let in.
    fn introduce(&self, link: &Link) -> Result<String> {
        let greeting = link.receive(Instant::now(), self.patience);
        let Greeting { weft_token, host } = greeting.map_err(|_| self.absent_leader())?;
        let Place { rank, size, .. } = *self.place;
        let (own_host, purpose) = (self.place.host.clone(), self.purpose.into());
        link.send(&Message::of(&Hello { weft_token, host: own_host, rank, size, purpose })?);
        match link.receive::<Admission>(Instant::now(), 2 * self.patience) {
            Ok(Ok(())) => Ok(host),
            Ok(Err(reason)) => Err(anyhow!("rank 0 refused this process: {}", excerpt(&reason))),
            Err(loss) => Err(LeaderLost { host: Some(host), loss }.into()),
        }
    }

    fn absent_leader(&self) -> LeaderLost {
        LeaderLost { host: self.place.host_of(0), loss: Loss::NeverArrived }
    }
}

/// Greets a caller, and sends it to `arrivals` if it answers as a rank does.
fn greet(streams: Streams, greeting: &Greeting, arrivals: &Sender<(Hello, Link)>) -> Result<()> {
    let patience = streams.silence;
    let link = Link::open(streams)?;
    link.send(&Message::of(greeting)?);
    if let Ok(hello) = link.receive::<Hello>(Instant::now(), patience)
        && hello.weft_token == greeting.weft_token
        && let Err(SendError((_, link))) = arrivals.send((hello, link))
    {
        link.send(&Message::of(&Admission::Err("it came after the others had begun".into()))?);
    }
    Ok(())
}
