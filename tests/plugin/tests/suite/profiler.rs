//! What NCCL's own tools see of the plugin: its profiler's events, and its filters on the log.

use std::ffi::c_ulong;

use nccl_sys::{NCCL_BOOTSTRAP, NCCL_ENV, NCCL_GRAPH, NCCL_INIT, NCCL_NET};
use weft_host::log::{self, Level};
use weft_host::{Code, RecvComm, Request, SendComm, Version, profiler};
use weft_tests::{
    KIB, MIB, Message, Slot, Test, assert_carries, connect_locally, finish, for_a_while, outcome,
    post,
};

use crate::assert_fails;

const PROFILED: [Version; 2] = [Version::V11, Version::V12];
/// A message of this size is too large to be sent before its receive is posted.
const LARGE: usize = 64 * KIB;

/// The events from one moment on.
struct Watch(usize);

impl Watch {
    fn start() -> Self {
        Self(profiler::events().len())
    }

    fn events(&self) -> Vec<profiler::Event> {
        profiler::events().split_off(self.0)
    }

    /// Each event's mark, and how often it has been stopped.
    fn stops(&self) -> Vec<(usize, usize)> {
        self.events().iter().map(|event| (event.parent, event.stops)).collect()
    }
}

fn receive(receiver: &RecvComm, size: usize, mark: usize) -> (Slot, Request) {
    let slot = Slot::incoming(receiver, Message::new(0, size));
    let request = post(|| receiver.irecv(&[slot.region().profiled(mark)]));
    (slot, request)
}

fn send(sender: &SendComm, size: usize, mark: usize) -> (Slot, Request) {
    let slot = Slot::outgoing(sender, Message::new(0, size));
    let request = post(|| sender.isend(slot.region().profiled(mark)));
    (slot, request)
}

#[test]
fn each_buffer_has_one_event_from_its_posting_until_it_is_reported_done() {
    Test::solo().tables(&PROFILED).run(|rank| {
        let context = rank.init();
        let device = context.devices().unwrap() - 1;
        let ((sender, receiver), watch) = (connect_locally(&context, device), Watch::start());
        let messages = [(MIB, 0), (8, 1)].map(|(size, tag)| Message::new(0, size).tagged(tag));
        let from = messages.map(|message| Slot::outgoing(&sender, message));
        let to = messages.map(|message| Slot::incoming(&receiver, message.into_capacity(2 * MIB)));

        for_a_while(|| assert!(sender.isend(from[0].region().profiled(9)).unwrap().is_none()));
        assert_eq!(watch.stops(), [], "a send that was put off has no event");

        let group = [to[0].region().profiled(1), to[1].region().profiled(2)];
        let receiving = post(|| receiver.irecv(&group));
        let [first, second] =
            [0, 1].map(|n| post(|| sender.isend(from[n].region().profiled(3 + n))));
        assert_eq!(watch.stops(), [(1, 0), (2, 0), (3, 0), (4, 0)]);
        finish(&sender, second);
        assert_eq!(watch.stops(), [(1, 0), (2, 0), (3, 0), (4, 1)]);
        finish(&receiver, receiving);
        assert_eq!(watch.stops(), [(1, 1), (2, 1), (3, 0), (4, 1)]);
        finish(&sender, first);
        drop((from, to, sender, receiver));
        assert_eq!(watch.stops(), [(1, 1), (2, 1), (3, 1), (4, 1)]);

        let told: Vec<_> = watch.events().iter().map(|event| event.transfer.unwrap()).collect();
        let shapes: Vec<_> = told.iter().map(|it| (it.opcode, it.length)).collect();
        assert_eq!(shapes, [(129, 2 * MIB), (129, 2 * MIB), (1, MIB), (1, 8)]);
        assert!(told.iter().all(|it| it.device == device), "{told:?}");
        assert_eq!((told[0].qpNum, told[0].wr_id), (told[1].qpNum, told[1].wr_id));
        assert_ne!(told[0].qpNum, told[2].qpNum);
        assert_ne!(told[2].wr_id, told[3].wr_id);
    });
}

/// No NCCL is loaded here, so the plugin must assume that a caller of v10 may be 2.27, whose
/// callback would crash.
#[test]
fn an_nccl_that_may_crash_at_an_event_gets_none_unless_the_user_asks() {
    for (disabled, stops) in [("none", &[][..]), ("profiler-crash", &[(1, 1), (2, 1)])] {
        Test::solo().tables(&[Version::V10]).env("WEFT_DISABLE_GUARD", disabled).run(|rank| {
            let ((sender, receiver), watch) = (connect_locally(&rank.init(), 0), Watch::start());
            let ((_to, receiving), (_from, sending)) =
                (receive(&receiver, 8, 1), send(&sender, 8, 2));
            finish(&receiver, receiving);
            finish(&sender, sending);
            assert_eq!(watch.stops(), stops);
        });
    }
}

/// The host's callback ends the process at a start with no handle, and at a stop with no event.
#[test]
fn nothing_is_started_without_a_handle_nor_stopped_without_an_event() {
    Test::solo().tables(&PROFILED).run(|rank| {
        let ((sender, receiver), watch) = (connect_locally(&rank.init(), 0), Watch::start());
        assert_carries(&sender, &receiver);
        let ((_to, receiving), (_from, sending)) = (receive(&receiver, 8, 0), send(&sender, 8, 0));
        finish(&receiver, receiving);
        finish(&sender, sending);
        assert_eq!(watch.stops(), []);
    });
}

#[test]
fn a_failure_stops_every_event_of_its_comm() {
    Test::solo().tables(&PROFILED).run(|rank| {
        let ((sender, receiver), watch) = (connect_locally(&rank.init(), 0), Watch::start());
        let [(first, failing), (second, _)] = [1, 2].map(|mark| receive(&receiver, LARGE, mark));
        sender.close().unwrap();
        assert_fails(Code::RemoteError, outcome(&receiver, failing));
        assert_eq!(watch.stops(), [(1, 1), (2, 1)]);
        drop((first, second, receiver));
        assert_eq!(watch.stops(), [(1, 1), (2, 1)]);
    });
}

#[test]
fn closing_stops_what_is_left_unless_the_profiler_may_be_gone() {
    for (sharing, stops) in [("0", 1), ("1", 0)] {
        let test = Test::solo().tables(&[Version::V12]);
        test.env("NCCL_COMM_SPLIT_SHARE_RESOURCES", sharing).run(|rank| {
            let ((sender, receiver), watch) = (connect_locally(&rank.init(), 0), Watch::start());
            let ((to, _), (from, _)) = (receive(&receiver, LARGE, 1), send(&sender, LARGE, 2));
            drop((from, to));
            assert_eq!(watch.stops(), [(1, 0), (2, 0)]);
            drop((sender, receiver));
            assert_eq!(watch.stops(), [(1, stops), (2, stops)]);
        });
    }
}

/// NCCL's logger shows a line if its level is within `NCCL_DEBUG`, and one of its flags is in
/// `NCCL_DEBUG_SUBSYS`. Its own warnings have every flag.
#[test]
fn the_log_is_filtered_like_nccls_own() {
    const DEFAULT: c_ulong = NCCL_INIT | NCCL_BOOTSTRAP | NCCL_ENV;
    Test::solo().tables(&crate::WITH_FINALIZE).run(|rank| {
        let context = rank.init();
        context.properties(-1).unwrap_err();
        drop((connect_locally(&context, 0), context));

        let lines = log::take();
        let shown = |levels: &[Level], subsystems: c_ulong| {
            let shown = lines.iter().filter(|it| levels.contains(&it.level));
            let shown: Vec<_> = shown.filter(|it| it.subsystems & subsystems != 0).collect();
            ["there is no device -1", ": provider ", "closing endpoints"]
                .map(|part| shown.iter().any(|line| line.text.contains(part)))
        };
        let (warn, info) = (&[Level::Warn], &[Level::Warn, Level::Info]);
        assert_eq!(shown(warn, !0), [true, false, false]);
        assert_eq!(shown(warn, NCCL_GRAPH), [true, false, false]);
        assert_eq!(shown(info, NCCL_GRAPH), [true, false, false]);
        assert_eq!(shown(info, DEFAULT), [true, true, false]);
        assert_eq!(shown(info, NCCL_NET), [true, true, true]);
        for line in &lines {
            assert!(info.contains(&line.level) && line.text.starts_with("NET/Weft"), "{line}");
        }
    });
}
