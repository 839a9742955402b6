//! The NICs at work: each operation from its doorbell to its completions.
//!
//! Every step of an operation waits for a seeded delay. So operations overtake each other, the pieces
//! of one land in any order, and either end may complete first.

mod landing;
mod steps;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use efa_model::error::Status;
use efa_model::nic::NicId;
use efa_model::time::Time;

use self::landing::{Landing, take_receive};
use self::steps::Steps;
use self::work::{Stage, Work, counted_as, send_completion};
use crate::abi::queues::{CompletionEntry, completion};
use crate::objects::{Count, Object, Objects, QueuePair};

/// How often work looks whether its broken path has been mended.
const PATH_RETRY: Duration = Duration::from_millis(5);
/// The first and the longest wait of work whose target has no receive posted.
const RNR_BACKOFF: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(2)];
/// What is due within this time is done at once, in its order. A sleep costs about as much.
const NOT_WORTH_A_SLEEP: Duration = Duration::from_micros(25);
/// After this long a turn ends, so that completions and commands are not held up by large copies.
const LONGEST_TURN: Duration = Duration::from_millis(1);
/// A turn that has copied into a real GPU ends by waiting about this long for a time slice. So it may
/// take as long, and many small copies share that wait.
const LONGEST_TURN_ON_GPU: Duration = Duration::from_millis(10);

enum Event {
    Advance(Box<Work>),
    /// The target of an operation gets its completion, unless its queue pair has been destroyed.
    Complete(Weak<QueuePair>, CompletionEntry),
}

/// What happens to an operation after one stage.
enum Next {
    After(Duration),
    /// The operation goes on after one trip of a packet. The duration applies unless the program is
    /// stepping the NICs.
    Trip(Duration),
    Done(Status),
}

#[derive(Default)]
pub struct Traffic {
    /// The pending events, by time and then in the order in which they were made.
    events: BTreeMap<(Time, u64), Event>,
    serial: u64,
    landing: Landing,
    /// Set while a program times the trips by steps of its own.
    steps: Option<Steps<Box<Work>>>,
    /// The completions of this turn. They are held back until their data has been copied.
    completed: Vec<(Rc<QueuePair>, CompletionEntry)>,
    /// The pairs of a NIC and a peer that has answered it at least once.
    responsive: BTreeSet<[NicId; 2]>,
}

impl Traffic {
    /// Does what is due, and says whether there was anything.
    pub fn turn(&mut self, objects: &Objects) -> bool {
        let mut was_active = self.fetch(objects);
        let start = Time::now();
        let horizon = start + NOT_WORTH_A_SLEEP;
        while let Some(first) = self.events.first_entry().filter(|first| first.key().0 <= horizon) {
            match first.remove() {
                Event::Advance(work) => was_active |= self.advance(work, objects),
                Event::Complete(qp, entry) => {
                    self.completed.extend(qp.upgrade().map(|qp| (qp, entry)));
                    was_active = true;
                }
            }
            let longest =
                if self.landing.bus.is_copying() { LONGEST_TURN_ON_GPU } else { LONGEST_TURN };
            if Time::now().since(start) > longest {
                break;
            }
        }
        self.landing.bus.finish(start);
        self.completed.drain(..).for_each(|(qp, entry)| report(&qp, entry));
        self.show_counts();
        was_active
    }

    /// Stores a count that its process has changed.
    pub fn show(&mut self, count: &Rc<Count>) {
        self.landing.risen.push(count.clone());
        self.show_counts();
    }

    /// Stores the counts that have risen. The caller has waited for the data of the operations that
    /// they count.
    fn show_counts(&mut self) {
        let Landing { risen, bus, .. } = &mut self.landing;
        if !risen.is_empty() {
            for count in risen.drain(..) {
                // An error means that the process has died, and then nobody needs the count.
                let _ = bus.write(&count.word, 0, &count.value.get().to_ne_bytes());
            }
            bus.finish(Time::default());
        }
    }

    /// When the next event is due, unless a doorbell rings first.
    pub fn due(&self) -> Time {
        self.events
            .first_key_value()
            .map_or(Time::NEVER, |(key, _)| key.0)
            .min(self.landing.bus.due())
    }

    /// Takes the work that has been rung, and says whether there was any.
    pub fn fetch(&mut self, objects: &Objects) -> bool {
        let mut was_rung = false;
        for qp in objects.queue_pairs() {
            while let Some((entry, is_whole)) = work::take_entry(qp) {
                was_rung = true;
                match is_whole.and_then(|()| Work::start(qp, entry, objects)) {
                    Ok((work, delay)) => self.travel(delay, work.into()),
                    Err(status) => {
                        self.landing.count(qp, counted_as(&entry), true);
                        self.show_counts();
                        report(qp, send_completion(&entry, status));
                    }
                }
            }
        }
        was_rung
    }

    /// Takes one step, and makes due the work whose trip ends with it. Later trips take
    /// `trip_steps`.
    pub fn step(&mut self, trip_steps: u32) {
        for work in self.steps.get_or_insert_default().step(trip_steps) {
            self.after(Duration::ZERO, Event::Advance(work));
        }
    }

    /// Makes due all work that waits for a step. Later trips go by the clock.
    pub fn stop_stepping(&mut self) {
        for work in self.steps.take().into_iter().flat_map(Steps::finish) {
            self.after(Duration::ZERO, Event::Advance(work));
        }
    }

    /// Ends what is under way on an object that has been destroyed.
    pub fn forget(&mut self, object: &Object) {
        match object {
            Object::Mr(region) if region.memory.is_on_gpu() => {
                self.landing.bus.flush(region.pd.nic)
            }
            Object::Qp(qp) => {
                // The provider reads these completions and drops them, so they count as no errors.
                let survives = |work: &Work| {
                    let is_flushed = Rc::ptr_eq(&work.qp, qp);
                    if is_flushed {
                        qp.complete(send_completion(&work.entry, Status::Flushed));
                    }
                    !is_flushed
                };
                self.events.retain(|_, event| match event {
                    Event::Advance(work) => survives(work),
                    Event::Complete(..) => true,
                });
                if let Some(steps) = &mut self.steps {
                    steps.retain(|work| survives(work));
                }
                while let Some(receive) = take_receive(qp) {
                    let (status, flags) = (Status::Flushed as u8, completion::OF_RECEIVE_QUEUE);
                    qp.complete(CompletionEntry {
                        id: receive[0].id,
                        status,
                        flags,
                        ..Default::default()
                    });
                }
            }
            _ => {}
        }
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.serial += 1;
        self.events.insert((Time::now() + delay, self.serial), event);
    }

    fn travel(&mut self, delay: Duration, work: Box<Work>) {
        match &mut self.steps {
            Some(steps) if !work.is_loopback() => steps.start(work),
            _ => self.after(delay, Event::Advance(work)),
        }
    }

    /// Advances an operation by one stage. Returns false if the operation is only waiting.
    fn advance(&mut self, mut work: Box<Work>, objects: &Objects) -> bool {
        let next = self.next_stage(&mut work, objects);
        while let Some((qp, entry)) = self.landing.received.pop() {
            let delay = qp.process.scrambler().delay();
            self.after(delay, Event::Complete(Rc::downgrade(&qp), entry));
        }
        let is_waiting = work.blocked_since.is_some() || work.refusals > 0;
        match next {
            Next::After(delay) => {
                self.after(delay, Event::Advance(work));
                !is_waiting
            }
            Next::Trip(delay) => {
                self.travel(delay, work);
                !is_waiting
            }
            Next::Done(status) => {
                if self.landing.count(&work.qp, counted_as(&work.entry), status != Status::Ok) {
                    let counters = work.qp.process.ledger.counters(work.nics[0]);
                    counters.counted_bytes.fetch_add(work.len as u64, Relaxed);
                }
                self.completed.push((work.qp.clone(), send_completion(&work.entry, status)));
                true
            }
        }
    }

    fn next_stage(&mut self, work: &mut Work, objects: &Objects) -> Next {
        if work.has_lost_its_address() {
            return Next::Done(Status::BadAddressHandle);
        }
        let target = work.target(objects);
        if !work.has_path(target.map(Rc::as_ref)) {
            return self.wait_for_path(work);
        }
        work.blocked_since = None;
        let plan = match &mut work.stage {
            Stage::Travelling(plan) => plan,
            &mut Stage::Answered(status) => {
                self.responsive.insert(work.nics);
                return Next::Done(status);
            }
        };
        let piece = plan.peek();
        let landed =
            target.ok_or(Status::NoSuchQp).and_then(|to| self.landing.land(work, to, piece));
        let status = match landed {
            Ok(()) if piece.last => Status::Ok,
            Ok(()) => {
                work.go_to_next_piece();
                return Next::After(piece.pause);
            }
            Err(Status::ReceiverNotReady) if work.may_retry() => {
                let [first, longest] = RNR_BACKOFF;
                work.refusals += 1;
                return Next::Trip(longest.min(first * (1 << work.refusals.min(16)) / 2));
            }
            Err(status) => status,
        };
        (work.stage, work.refusals) = (Stage::Answered(status), 0);
        Next::Trip(work.flight_time())
    }

    /// A NIC retries for a while, and then gives up, whether or not the operation has landed.
    fn wait_for_path(&self, work: &mut Work) -> Next {
        let now = Time::now();
        if now.since(*work.blocked_since.get_or_insert(now)) < work.qp.process.config.timeout {
            return Next::After(PATH_RETRY);
        }
        let has_answered = self.responsive.contains(&work.nics);
        Next::Done(if has_answered { Status::Unresponsive } else { Status::Unreachable })
    }
}

fn report(qp: &QueuePair, entry: CompletionEntry) {
    let has_failed = entry.status != Status::Ok as u8;
    qp.process.ledger.counters(qp.pd.nic).errors.fetch_add(has_failed.into(), Relaxed);
    qp.complete(entry);
}
