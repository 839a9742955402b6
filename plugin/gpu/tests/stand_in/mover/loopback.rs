//! Jobs that a NIC carries out.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use weft_gpu::{Direction, Error, Loopback, Transfer};

use super::*;

type Words = [u64; 8];

/// It reaches a part of `device`, shuffles its copies, and notes what a kernel could see after each.
struct Nic {
    device: Arc<Buffer>,
    reach: Range<u64>,
    rng: SmallRng,
    seen: Arc<Mutex<Vec<Words>>>,
    fails: bool,
    /// The first batch of stores times out, after this many of them have landed.
    times_out_after: Option<usize>,
}

impl Loopback for Nic {
    fn reaches(&self, address: u64, len: usize) -> bool {
        let Some(offset) = address.checked_sub(self.device.address()) else { return false };
        self.reach.start <= offset && offset + len as u64 <= self.reach.end
    }

    fn copy(&mut self, transfers: &[Transfer]) -> Result<(), Error> {
        let mut transfers = transfers.to_vec();
        transfers.shuffle(&mut self.rng);
        let landing = self.times_out_after.take_if(|_| transfers[0].direction == Direction::Up);
        transfers.truncate(landing.unwrap_or(usize::MAX));
        for Transfer { direction, host, device, len } in transfers {
            assert!(self.reaches(device, len));
            // SAFETY: the mover names host memory that is its own for now.
            let host = unsafe { slice::from_raw_parts_mut(host as *mut u8, len) };
            let offset = (device - self.device.address()) as usize;
            match direction {
                Direction::Up => self.device.write(offset, host).unwrap(),
                Direction::Down => host.copy_from_slice(&self.device.read(offset, len).unwrap()),
            }
            self.seen.lock().unwrap().push(std::array::from_fn(|at| word(&self.device, at * 8)));
        }
        match (self.fails, landing) {
            (true, _) => Err(Error::Loopback("it is down".into())),
            (_, Some(_)) => Err(Error::StoreTimedOut("no answer".into())),
            _ => Ok(()),
        }
    }
}

impl Nic {
    fn new(rig: &Rig, reach: Range<u64>, seed: u64) -> Self {
        let (device, rng) = (rig.gpu.alloc(256).unwrap().into(), SmallRng::seed_from_u64(seed));
        Self { device, reach, rng, seen: Arc::default(), fails: false, times_out_after: None }
    }

    fn start(self, rig: &Rig) -> (Mover, Arc<Buffer>) {
        let (device, context) = (self.device.clone(), rig.capture(&rig.gpu));
        (
            Mover::start_with(&context, MoverOptions::default(), Some(Box::new(self))).unwrap(),
            device,
        )
    }
}

/// Each add sets a bit of its own, so a word tells which have shown.
#[test]
fn no_add_shows_before_an_earlier_one_of_its_sender_and_none_calls_the_driver() {
    for seed in 0..20 {
        let (rig, mut rng) = (Rig::new(&[]), SmallRng::seed_from_u64(seed));
        let nic = Nic::new(&rig, 0..256, seed);
        let (seen, (mover, device)) = (nic.seen.clone(), nic.start(&rig));
        let adds: Vec<_> =
            (0..64).map(|bit| (bit, rng.random_range(0..4), rng.random_range(0..8))).collect();
        let jobs =
            adds.iter().map(|&(bit, sender, at)| add_from(sender, &device, at * 8, 1 << bit));
        // The first job holds the thread up, so that the others come as one batch.
        let held = seen.lock().unwrap();
        let last = submit(&mover, jobs);
        drop(held);
        finish(&mover, last).unwrap();
        assert_eq!(rig.stand_in.count("urgent_work"), 0);
        for words in seen.lock().unwrap().iter() {
            for sender in 0..4 {
                let its = adds.iter().filter(|add| add.1 == sender);
                assert!(
                    its.map(|&(bit, _, at)| words[at] >> bit & 1 == 0).is_sorted(),
                    "seed {seed}"
                );
            }
        }
        assert_eq!((0..8).map(|at| word(&device, at * 8)).sum::<u64>(), u64::MAX);
    }
}

#[test]
fn what_the_nic_does_not_reach_goes_through_the_driver_in_its_turn() {
    let rig = Rig::new(&[]);
    let (mover, device) = Nic::new(&rig, 0..16, 1).start(&rig);
    let (out, mut back) = (patterned(&mover, 32), mover.pin(32).unwrap());
    let jobs = [
        upload(&out, 0, &device, 0, 16),
        upload(&out, 16, &device, 16, 16),
        add(&device, 8, 1),
        add(&device, 16, 2),
        download(&device, 0, &back, 0, 16),
        download(&device, 16, &back, 16, 16),
    ];
    let calls = rig.run_together(&mover, jobs);
    assert_eq!((calls.uploads, calls.downloads, calls.stores), (1, 2, 1));
    let mut expected: Vec<u8> = (1..=32).collect();
    (expected[8], expected[16]) = (10, 19);
    assert_eq!(bytes(&mut back)[..32], expected);
}

#[test]
fn a_failure_of_the_nic_is_that_of_the_mover() {
    let rig = Rig::new(&[]);
    let (mover, device) = Nic { fails: true, ..Nic::new(&rig, 0..256, 1) }.start(&rig);
    assert_eq!(run(&mover, [add(&device, 0, 1)]), Err(Error::Loopback("it is down".into())));
}

#[test]
fn stores_that_time_out_are_repeated_only_where_they_did_not_land() {
    for landed in 0..=4 {
        let rig = Rig::new(&[]);
        let nic = Nic { times_out_after: Some(landed), ..Nic::new(&rig, 0..256, landed as u64) };
        let (seen, (mover, device)) = (nic.seen.clone(), nic.start(&rig));
        device.write(0, &[10u64; 4].map(u64::to_ne_bytes).concat()).unwrap();
        let held = seen.lock().unwrap();
        let last = submit(&mover, (0..4).map(|at| add_from(at, &device, at * 8, 1)));
        drop(held);
        finish(&mover, last).unwrap();
        assert_eq!([0, 8, 16, 24].map(|at| word(&device, at)), [11; 4]);
    }
}

#[test]
fn a_store_that_times_out_is_not_repeated_where_a_reset_could_hide_it() {
    let rig = Rig::new(&[]);
    let (mover, device) = Nic { times_out_after: Some(0), ..Nic::new(&rig, 0..256, 1) }.start(&rig);
    assert_eq!(run(&mover, [add(&device, 0, 1)]), Err(Error::StoreTimedOut("no answer".into())));
    assert_eq!(word(&device, 0), 0);
}
