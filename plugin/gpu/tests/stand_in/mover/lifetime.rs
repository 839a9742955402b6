//! Starting, sleeping and ending, and what the application may notice of it.

use std::cell::Cell;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::sync::mpsc::{Sender, TryRecvError, channel};
use std::{env, fs, thread};

use weft_gpu::{Mover, MoverOptions};

use super::*;

#[test]
fn nothing_waits_for_the_device_or_disturbs_the_caller() {
    let rig = Rig::new(&[]);
    let (context, other) = (rig.capture(&rig.gpu), rig.cuda.primary(1).unwrap());
    let device = rig.gpu.alloc(64).unwrap();
    other.make_current().unwrap();
    rig.stand_in.set("FAKE_CUDA_CAPTURING", "1");

    let mover = Mover::start(&context, MoverOptions::default()).unwrap();
    assert_eq!(["streams", "urgent_streams"].map(|what| rig.stand_in.count(what)), [1, 1]);
    let host = patterned(&mover, 8);
    let (up, down) = (upload(&host, 0, &device, 0, 8), download(&device, 8, &host, 0, 8));
    run(&mover, [up, add(&device, 8, 1), down]).unwrap();
    mover.forget(device.address()..device.address() + 64).wait();
    drop((mover, host));

    assert_eq!(["streams", "device_waits"].map(|what| rig.stand_in.count(what)), [0, 0]);
    assert_eq!(rig.cuda.current(), Ok(Some(other.handle())));
    assert!(other.alloc(1).is_err(), "the thread was left in relaxed mode");
}

#[test]
fn forget_and_drop_wait_for_the_jobs_before_them() {
    let rig = Rig::new(&[("FAKE_CUDA_WAIT_US", "2000")]);
    let device = rig.gpu.alloc(8).unwrap();
    let mover = rig.start(MoverOptions { batch: 2, ..MoverOptions::default() });
    submit(&mover, [add(&device, 0, 1); 9]);
    mover.forget(0..0).wait();
    assert_eq!((mover.completed(), word(&device, 0)), (Ok(9), 9));
    submit(&mover, [add(&device, 0, 1); 9]);
    drop(mover);
    assert_eq!(word(&device, 0), 18);
}

#[test]
fn forget_returns_at_once_and_its_fence_outlives_the_mover() {
    let rig = Rig::new(&[]);
    let (mover, device) = (rig.mover(), rig.gpu.alloc(8).unwrap());
    let (fence, _in_use) = rig.while_stalled(&mover, || {
        let fence = mover.forget(0..1);
        assert_eq!((submit(&mover, [add(&device, 0, 1)]), mover.completed()), (2, Ok(0)));
        fence
    });
    drop(mover);
    fence.wait();
    assert_eq!(word(&device, 0), 1);
}

#[test]
fn the_thread_has_its_name_sleeps_when_idle_and_is_joined() {
    let rig = Rig::new(&[("FAKE_CUDA_MISSING", "cuStreamWriteValue64")]);
    let (device, (tell, told)) = (rig.gpu.alloc(8).unwrap(), channel());
    let tell_task = move |_| {
        // The sender is then dropped as the thread ends.
        thread_local!(static KEPT: Cell<Option<Sender<PathBuf>>> = const { Cell::new(None) });
        KEPT.set(Some(Sender::clone(&tell)));
        tell.send(fs::canonicalize("/proc/thread-self").unwrap()).unwrap();
    };
    let mover = rig.mover();
    on_log(tell_task, || run(&mover, [add(&device, 0, 1)])).unwrap();
    let status = told.recv().unwrap().join("status");
    let read = || fs::read_to_string(&status).unwrap();
    assert!(read().starts_with("Name:\tweft-gin\n"));

    until(|| read().contains("S (sleeping)"));
    let switches = || read().split_once("voluntary_ctxt_switches").map(|(_, rest)| rest.to_owned());
    until(|| {
        let before = switches();
        thread::sleep(Duration::from_millis(100));
        switches() == before && read().contains("S (sleeping)")
    });
    run(&mover, [add(&device, 0, 1)]).unwrap();
    drop(mover);
    assert_eq!(told.try_recv(), Err(TryRecvError::Disconnected));
}

#[test]
fn a_mover_and_its_memory_outlive_their_context() {
    for comes_back in [false, true] {
        let rig = Rig::new(&[]);
        let (gdrcopy, device) = (rig.stand_in.gdrcopy(&[]), rig.gpu.alloc(8).unwrap());
        let mover = rig.mover_with(Some(&gdrcopy));
        let mut host = patterned(&mover, 8);
        run(&mover, [upload(&host, 0, &device, 0, 8), add(&device, 0, 1)]).unwrap();
        let Rig { stand_in, cuda, gpu, .. } = rig;
        drop((device, gpu));
        assert_eq!(stand_in.count("contexts"), 0);
        let _again = comes_back.then(|| cuda.primary(0).unwrap());

        assert_eq!(mover.pin(8).is_ok(), comes_back);
        mover.forget(0..1).wait();
        drop(mover);
        assert_eq!(bytes(&mut host)[..2], [1, 2]);
        assert_eq!([stand_in.count("stale_streams"), gdrcopy.count("connections")], [0, 0]);
    }
}

#[test]
fn a_mover_can_be_dropped_at_exit_after_the_driver_has_shut_down() {
    static LEFT: Mutex<Option<(Mover, Pinned, Rig)>> = Mutex::new(None);
    extern "C" fn at_exit() {
        let left = LEFT.lock().unwrap().take().unwrap();
        left.2.stand_in.set("FAKE_CUDA_FAIL", "*=4");
        drop(left);
        eprintln!("dropped at exit");
    }
    if env::var_os("TEST_DROP_AT_EXIT").is_some() {
        let rig = Rig::new(&[]);
        let (mover, device) = (rig.mover(), rig.gpu.alloc(8).unwrap());
        run(&mover, [add(&device, 0, 1)]).unwrap();
        let host = mover.pin(1).unwrap();
        *LEFT.lock().unwrap() = Some((mover, host, rig));
        // SAFETY: the handler is a function of this program.
        assert_eq!(unsafe { libc::atexit(at_exit) }, 0);
        return;
    }
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env("TEST_DROP_AT_EXIT", "1")
        .env("TEST_FAKE_CUDA_DIR", weft_test_gpu::stand_in_dir())
        .output()
        .unwrap();
    assert!(child.status.success() && child.stderr == b"dropped at exit\n", "{child:?}");
}
