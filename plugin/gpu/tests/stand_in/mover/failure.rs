//! Failures stay, and never hang the caller.

use weft_gpu::{Error, Job, Mover, MoverOptions};

use super::*;

/// Checks that `error` is all that the mover has to say from now on, and that it does no more.
fn stays_failed(mover: Mover, error: &Error, device: &Buffer) {
    let before = word(device, 0);
    submit(&mover, [add(device, 0, 1)]);
    mover.forget(0..u64::MAX).wait();
    assert_eq!(mover.completed().as_ref(), Err(error));
    drop(mover);
    assert_eq!(word(device, 0), before);
}

#[test]
fn a_failed_call_becomes_the_lasting_error() {
    let rig = Rig::new(&[("FAKE_CUDA_MISSING", "cuStreamWriteValue64")]);
    let device = rig.gpu.alloc(8).unwrap();
    for failing in ["cuMemcpyDtoHAsync", "cuStreamSynchronize", "cuMemcpyHtoDAsync"] {
        let mover = rig.mover();
        rig.stand_in.set("FAKE_CUDA_FAIL", failing);
        let error = run(&mover, [add(&device, 0, 1)]).unwrap_err();
        assert!(matches!(error, Error::Call { call, .. } if call == failing), "{error}");
        rig.stand_in.set("FAKE_CUDA_FAIL", "");
        stays_failed(mover, &error, &device);
        assert_eq!(rig.stand_in.count("streams"), 0);
    }
    run(&rig.mover(), [add(&device, 0, 1)]).unwrap();
}

#[test]
fn a_panic_in_the_thread_becomes_the_lasting_error() {
    let rig = Rig::new(&[("FAKE_CUDA_MISSING", "cuStreamWriteValue64")]);
    let device = rig.gpu.alloc(8).unwrap();
    let mover = rig.mover();
    let broken = |_| panic!("the log is broken");
    let error = on_log(broken, || run(&mover, [add(&device, 0, 1)])).unwrap_err();
    assert_eq!(error.to_string(), "the GIN progress thread panicked: the log is broken");
    assert!(error.is_system());
    stays_failed(mover, &error, &device);
    run(&rig.mover(), [add(&device, 0, 1)]).unwrap();
}

#[test]
fn a_bad_job_is_an_error_and_no_later_signal_shows() {
    let rig = Rig::new(&[]);
    let device = rig.gpu.alloc(64).unwrap();
    let host = patterned(&rig.mover(), 128);
    for (job, words) in [
        (add(&device, 4, 1), "not aligned"),
        (add(&device, 64, 1), "CUDA_ERROR_INVALID_VALUE"),
        (Job::Add { address: u64::MAX - 7, value: 1, sender: 0 }, "CUDA_ERROR_INVALID_VALUE"),
        (upload(&host, 0, &device, 8, 57), "CUDA_ERROR_INVALID_VALUE"),
        (Job::Download { from: u64::MAX, to: host.address(), len: 2 }, "past the end"),
    ] {
        let error = run(&rig.mover(), [job, add(&device, 0, 1)]).unwrap_err();
        assert!(error.to_string().contains(words), "{job:x?}: {error}");
        assert_eq!(device.read(0, 64).unwrap(), [0; 64]);
    }
}

#[test]
fn copies_in_flight_land_before_the_error_shows() {
    let rig = Rig::new(&[("FAKE_CUDA_WAIT_US", "20000")]);
    let device = rig.gpu.alloc(64).unwrap();
    for by_forget in [false, true] {
        device.write(0, &[0; 2]).unwrap();
        let mover = rig.mover();
        let host = patterned(&mover, 128);
        let jobs = [upload(&host, 0, &device, 0, 2), upload(&host, 0, &device, 8, 57)];
        let (last, _in_use) = rig.while_stalled(&mover, || submit(&mover, jobs));
        match by_forget {
            true => mover.forget(0..1).wait(),
            false => _ = finish(&mover, last),
        }
        assert!(mover.completed().is_err());
        assert_eq!(device.read(0, 2).unwrap(), [1, 2]);
    }
}

#[test]
fn a_start_that_fails_leaves_the_caller_as_it_was() {
    let rig = Rig::new(&[]);
    let context = rig.capture(&rig.gpu);
    for step in [
        "cuCtxPushCurrent",
        "cuThreadExchangeStreamCaptureMode",
        "cuMemHostRegister",
        "cuCtxGetStreamPriorityRange",
        "cuStreamCreateWithPriority",
        "cuCtxGetDevice",
    ] {
        rig.stand_in.set("FAKE_CUDA_FAIL", step);
        let error = Mover::start(&context, MoverOptions::default()).unwrap_err();
        assert!(matches!(error, Error::Call { call, .. } if call == step), "{error}");
        assert_eq!((rig.cuda.current(), rig.stand_in.count("streams")), (Ok(None), 0), "{step}");
    }
}
