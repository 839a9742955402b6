//! What shows when, and that no add is lost.

use std::thread;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use weft_gpu::{Mover, MoverOptions};
use weft_test_gpu::with_log;

use super::*;

#[test]
fn the_thread_works_in_the_context_that_it_was_given() {
    let rig = Rig::new(&[]);
    let contexts =
        [rig.gpu.clone(), rig.cuda.primary(1).unwrap(), rig.cuda.create_context(0).unwrap()];
    let captured = contexts.each_ref().map(|context| rig.capture(context));
    let movers = captured.map(|context| Mover::start(&context, MoverOptions::default()).unwrap());
    for (mover, context) in movers.iter().zip(&contexts) {
        let (host, device) = (patterned(mover, 4), context.alloc(16).unwrap());
        run(mover, [upload(&host, 0, &device, 0, 4), add(&device, 8, 7)]).unwrap();
        assert_eq!((device.read(0, 4).unwrap(), word(&device, 8)), (vec![1, 2, 3, 4], 7));
    }
}

#[test]
fn tickets_count_from_one_and_complete_only_with_their_jobs() {
    let rig = Rig::new(&[]);
    let (mover, device) = (rig.mover(), rig.gpu.alloc(8).unwrap());
    assert_eq!(mover.completed(), Ok(0));
    let _in_use = rig.while_stalled(&mover, || {
        assert_eq!([(); 2].map(|()| submit(&mover, [add(&device, 0, 1)])), [2, 3]);
        assert_eq!((mover.completed(), word(&device, 0)), (Ok(0), 0));
    });
    finish(&mover, 3).unwrap();
    assert_eq!((mover.completed(), word(&device, 0)), (Ok(3), 2));
}

#[test]
fn an_add_wraps_and_starts_from_what_the_gpu_left() {
    for knobs in [
        &[][..],
        &[("FAKE_CUDA_VERSION", "11030")],
        &[("FAKE_CUDA_FAIL", "cuStreamWriteValue64=801")],
    ] {
        let rig = Rig::new(knobs);
        let gdrcopy = rig.stand_in.gdrcopy(&[]);
        for mover in [None, Some(&gdrcopy)].map(|gdrcopy| rig.mover_with(gdrcopy)) {
            let device = rig.gpu.alloc(8).unwrap();
            for (left, sum) in [(0, 5), (0, 5), (u64::MAX - 1, 3)] {
                device.write(0, &left.to_ne_bytes()).unwrap();
                rig.run_together(&mover, [add(&device, 0, u64::MAX), add(&device, 0, 6)]);
                assert_eq!(word(&device, 0), sum, "{knobs:?}");
            }
        }
        let tries = rig.stand_in.count("cuStreamWriteValue64");
        assert!(if knobs.is_empty() { tries == 3 } else { tries <= 1 }, "{tries}, {knobs:?}");
    }
}

#[test]
fn words_are_stored_after_the_data_and_in_the_order_of_their_sender() {
    let rig = Rig::traced();
    let device = rig.gpu.alloc(64).unwrap();
    let (_, lines) = with_log(|| {
        let mover = rig.mover();
        let host = patterned(&mover, 8);
        let [a, b, c] = [16, 0, 8].map(|offset| add(&device, offset, 1));
        rig.run_together(&mover, [c, a, upload(&host, 0, &device, 32, 8), b, c]);
    });
    let writes = |line: &String| {
        let names = |at: &u64| line.contains(&format!("={:#x},", device.address() + at));
        let is_write = line.starts_with("cuMemcpyHtoD") || line.starts_with("cuStreamWrite");
        (0..64).find(names).filter(|_| is_write)
    };
    assert_eq!(lines.iter().filter_map(writes).collect::<Vec<_>>(), [32, 8, 16, 0, 8]);
}

#[test]
fn any_mix_of_jobs_ends_as_if_they_ran_one_by_one() {
    const SIZE: usize = 1024;
    const JOBS: usize = 400;
    for seed in 0..12 {
        let missing = if seed % 4 == 1 { "cuStreamWriteValue64" } else { "" };
        let rig = Rig::new(&[("FAKE_CUDA_MISSING", missing)]);
        let gdrcopy = (seed % 4 == 2).then(|| rig.stand_in.gdrcopy(&[]));
        let (batch, gdrcopy) = ([1024, 7, 1][seed % 3], gdrcopy.as_ref().map(|g| g.path().into()));
        let mover = rig.start(MoverOptions { batch, gdrcopy, warns_of_hangs: false });
        let (mut out, mut back) = (patterned(&mover, SIZE), mover.pin(JOBS * 40).unwrap());
        let device = rig.gpu.alloc(SIZE).unwrap();

        let mut rng = SmallRng::seed_from_u64(seed as u64);
        let (mut model, mut seen, mut jobs) = ([0u8; SIZE], Vec::new(), Vec::new());
        let mut at = 0;
        for _ in 0..JOBS {
            let len = rng.random_range(0..=40);
            if at + 40 > SIZE || rng.random() {
                at = rng.random_range(0..=SIZE - 40);
            }
            match rng.random_range(0..4) {
                0 => {
                    jobs.push(upload(&out, at, &device, at, len));
                    model[at..][..len].copy_from_slice(&bytes(&mut out)[at..][..len]);
                }
                1 => {
                    jobs.push(download(&device, at, &back, seen.len(), len));
                    seen.extend_from_slice(&model[at..][..len]);
                }
                _ => {
                    let (word, value) = (&mut model.as_chunks_mut().0[at / 8], rng.random());
                    *word = u64::from_ne_bytes(*word).wrapping_add(value).to_ne_bytes();
                    jobs.push(add_from(rng.random_range(0..3), &device, at / 8 * 8, value));
                }
            }
            at += len;
        }
        rig.run_together(&mover, jobs);
        assert!(device.read(0, SIZE).unwrap() == model, "seed {seed}");
        assert!(bytes(&mut back)[..seen.len()] == seen, "seed {seed}");
    }
}

#[test]
fn data_is_whole_whenever_its_signal_shows() {
    const PUTS: usize = 500;
    let rig = Rig::new(&[("FAKE_CUDA_WAIT_US", "20")]);
    let gdrcopy = rig.stand_in.gdrcopy(&[]);
    for mover in [None, Some(&gdrcopy)].map(|gdrcopy| rig.mover_with(gdrcopy)) {
        let (mut host, device) = (patterned(&mover, PUTS * 64), rig.gpu.alloc(1 << 16).unwrap());
        let expected = bytes(&mut host).to_vec();
        for at in (0..PUTS * 64).step_by(64) {
            submit(&mover, [upload(&host, at, &device, 8 + at, 64), add(&device, 0, 64)]);
            while word(&device, 0) == at as u64 {
                mover.completed().unwrap();
            }
            assert!(device.read(8 + at, 64).unwrap() == expected[at..][..64], "at {at}");
        }
    }
}

#[test]
fn movers_that_share_a_word_lose_no_add() {
    let rig = Rig::new(&[("FAKE_CUDA_WAIT_US", "20")]);
    let (gdrcopy, device) = (rig.stand_in.gdrcopy(&[]), rig.gpu.alloc(8).unwrap());
    let other_context = rig.cuda.create_context(0).unwrap();
    let other = Mover::start(&rig.capture(&other_context), MoverOptions::default()).unwrap();
    let job = add(&device, 0, 1);
    thread::scope(|scope| {
        for mover in [rig.mover(), other, rig.mover_with(Some(&gdrcopy))] {
            scope.spawn(move || (0..300).for_each(|_| run(&mover, [job]).unwrap()));
        }
    });
    assert_eq!(word(&device, 0), 900);
}
