//! Real sockets on loopback, with checks that are a second apart on a clock of the test's own.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;

use super::*;

const IDENTITY: u64 = 7;
const SECOND: Duration = Duration::from_secs(1);

struct Scene {
    listener: TcpListener,
    watch: Watch,
    now: Instant,
}

impl Scene {
    /// The watch has connected, and the listener has not accepted.
    fn new() -> Self {
        let (listener, now) = (TcpListener::bind("127.0.0.1:0").unwrap(), Instant::now());
        let watch = Watch::new(IDENTITY, listener.local_addr().unwrap(), now);
        let mut scene = Self { listener, watch, now };
        scene.wait(1).unwrap();
        scene
    }

    fn wait(&mut self, seconds: u32) -> Result<(), Loss> {
        (0..seconds).try_for_each(|_| {
            // A busy kernel may deliver on loopback a moment after the call that sent.
            thread::sleep(Duration::from_millis(5));
            self.now += SECOND;
            self.watch.check(self.now, 5 * SECOND)
        })
    }

    fn answer(&self, bytes: &[u8]) -> TcpStream {
        let (mut stream, _) = self.listener.accept().unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }
}

#[test]
fn a_listener_that_never_accepts_may_be_a_stopped_peer() {
    assert_eq!(Scene::new().wait(20), Ok(()));
}

#[test]
fn any_other_greeting_shows_that_the_peer_was_replaced() {
    let too_long = [&greeting(IDENTITY)[..], b"!"].concat();
    for bytes in [&greeting(IDENTITY + 1)[..], b"220 ready\r\n", b"?", &too_long] {
        let mut scene = Scene::new();
        let _stream = scene.answer(bytes);
        assert_eq!(scene.wait(3), Err(Loss::Replaced));
    }
}

#[test]
fn a_greeting_may_come_in_pieces() {
    let (mut scene, greeting) = (Scene::new(), greeting(IDENTITY));
    let mut stream = scene.answer(&greeting[..5]);
    scene.wait(1).unwrap();
    stream.write_all(&greeting[5..]).unwrap();
    assert_eq!(scene.wait(8), Ok(()));
}

#[test]
fn a_program_that_hangs_up_on_the_query_is_not_the_peer() {
    // With unread bytes, its close is a reset.
    for len in [1, QUERY.len()] {
        let mut scene = Scene::new();
        let mut stream = scene.answer(&[]);
        scene.wait(1).unwrap();
        stream.read_exact(&mut vec![0; len]).unwrap();
        drop(stream);
        assert_eq!(scene.wait(2), Err(Loss::Closed));
    }
}

#[test]
fn a_reset_of_a_sound_connection_is_survived_even_by_a_stopped_peer() {
    let mut scene = Scene::new();
    let stream = Socket::from(scene.answer(&greeting(IDENTITY)));
    scene.wait(1).unwrap();
    stream.set_linger(Some(Duration::ZERO)).unwrap();
    drop(stream);
    assert_eq!(scene.wait(10), Ok(()));
}

#[test]
fn after_a_close_while_nobody_waited_the_peer_must_greet_again() {
    for (greets, expected) in [(true, Ok(())), (false, Err(Loss::Closed))] {
        let mut scene = Scene::new();
        drop(scene.answer(&greeting(IDENTITY)));
        scene.now += 2 * PAUSE;
        scene.wait(1).unwrap();
        let _stream = greets.then(|| scene.answer(&greeting(IDENTITY)));
        assert_eq!(scene.wait(6), expected);
    }
}

#[test]
fn the_kernel_probes_only_while_the_peer_is_awaited() {
    let mut scene = Scene::new();
    for (gap, expected) in [(SECOND, true), (2 * PAUSE, false), (SECOND, true)] {
        scene.wait(1).unwrap();
        scene.now += gap;
        scene.watch.stop_probing_if_idle(scene.now);
        let socket = &scene.watch.connection.as_ref().unwrap().socket;
        assert_eq!(socket.keepalive().unwrap(), expected);
    }
}
