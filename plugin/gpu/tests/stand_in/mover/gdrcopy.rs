//! Signals through GDRCopy's stand-in.

use weft_gpu::MoverOptions;
use weft_test_gpu::{Place, SEGMENT, with_log};

use super::*;

const PAGE: usize = 1 << 16;

fn leaves_nothing(mover: Mover, gdrcopy: &StandIn) {
    drop(mover);
    assert_eq!(["connections", "pins", "misuses"].map(|what| gdrcopy.count(what)), [0; 3]);
}

#[test]
fn pages_are_pinned_at_first_use_and_the_driver_is_left_out() {
    let rig = Rig::new(&[]);
    let (gdrcopy, device) = (rig.stand_in.gdrcopy(&[]), rig.gpu.alloc_segments(2).unwrap());
    let mover = rig.mover_with(Some(&gdrcopy));
    assert!(mover.signals_by_gdrcopy() && gdrcopy.count("pins") == 0);
    let offsets = [SEGMENT - PAGE, SEGMENT - 8, SEGMENT];
    for round in 1..=3 {
        assert_eq!(
            rig.run_together(&mover, offsets.map(|at| add(&device, at, 1))),
            Calls::default()
        );
        assert_eq!(offsets.map(|at| word(&device, at)), [round; 3]);
    }
    assert_eq!(gdrcopy.count("gdr_map"), 2);
    leaves_nothing(mover, &gdrcopy);
}

#[test]
fn pins_are_forced_through_pcie_where_the_library_and_the_gpu_can() {
    for (version, coherent, forced) in [("2.5", "1", 1), ("2.6", "0", 0), ("2.4", "1", 0)] {
        let rig = Rig::new(&[]);
        let knobs = [("FAKE_GDRCOPY_VERSION", version), ("FAKE_GDRCOPY_COHERENT", coherent)];
        let (gdrcopy, device) = (rig.stand_in.gdrcopy(&knobs), rig.gpu.alloc(8).unwrap());
        let mover = rig.mover_with(Some(&gdrcopy));
        run(&mover, [add(&device, 0, 1)]).unwrap();
        assert_eq!(["mappings", "pcie_pins"].map(|what| gdrcopy.count(what)), [1, forced]);
        leaves_nothing(mover, &gdrcopy);
    }
}

#[test]
fn a_c2c_gpu_whose_pins_cannot_go_through_pcie_is_logged_once() {
    for (version, c2c, expected) in [("2.5", "1", 0), ("2.4", "1", 1), ("2.4", "0", 0)] {
        let rig = Rig::new(&[("FAKE_CUDA_C2C", c2c)]);
        let knobs = [("FAKE_GDRCOPY_VERSION", version), ("FAKE_GDRCOPY_COHERENT", c2c)];
        let (gdrcopy, device) = (rig.stand_in.gdrcopy(&knobs), rig.gpu.alloc_segments(2).unwrap());
        let jobs = [0, SEGMENT].map(|offset| add(&device, offset, 1));
        let (_, lines) =
            weft_test_gpu::with_log(|| run(&rig.mover_with(Some(&gdrcopy)), jobs).unwrap());
        assert_eq!(
            lines.iter().filter(|line| line.contains("PCIe")).count(),
            expected,
            "{lines:?}"
        );
    }
}

#[test]
fn forget_drops_the_pages_of_its_range_so_that_new_memory_gets_the_signal() {
    let rig = Rig::new(&[]);
    let (gdrcopy, mut device) = (rig.stand_in.gdrcopy(&[]), rig.gpu.alloc_segments(3).unwrap());
    let mover = rig.mover_with(Some(&gdrcopy));
    let offsets = [SEGMENT - 8, SEGMENT + 8, 2 * SEGMENT - 8, 2 * SEGMENT];
    let jobs = offsets.map(|at| add(&device, at, 1));
    submit(&mover, jobs);
    let middle = device.address() + SEGMENT as u64;
    mover.forget(middle + 8..middle + SEGMENT as u64).wait();
    assert_eq!(gdrcopy.count("pins"), 2);
    device.remap(1, Place::Gpu(0)).unwrap();
    run(&mover, jobs).unwrap();
    assert_eq!(offsets.map(|at| word(&device, at)), [2, 1, 1, 2]);
    leaves_nothing(mover, &gdrcopy);
}

#[test]
fn the_pages_are_bounded_and_a_busy_one_stays() {
    let rig = Rig::new(&[]);
    let (gdrcopy, device) = (rig.stand_in.gdrcopy(&[]), rig.gpu.alloc(300 * PAGE).unwrap());
    let mover = rig.mover_with(Some(&gdrcopy));
    for page in 1..300 {
        run(&mover, [add(&device, 0, 1), add(&device, page * PAGE, 1)]).unwrap();
    }
    assert_eq!(["pins", "gdr_map"].map(|what| gdrcopy.count(what)), [128, 300]);
    rig.run_together(&mover, (1..300).map(|page| add(&device, page * PAGE, 1)));
    assert!(word(&device, 0) == 299 && (1..300).all(|page| word(&device, page * PAGE) == 2));
    leaves_nothing(mover, &gdrcopy);
}

#[test]
fn pages_that_cannot_be_mapped_go_by_the_driver_and_are_logged_once() {
    for (failing, by_driver) in [("", 3), ("gdr_map", 4)] {
        let rig = Rig::new(&[]);
        let gdrcopy = rig.stand_in.gdrcopy(&[("FAKE_GDRCOPY_FAIL", failing)]);
        let places = [Place::Gpu(0), Place::GpuWithoutRdma(0), Place::Host];
        let device = rig.gpu.alloc_vmm(&places).unwrap();
        // The last word can be mapped, but may not overtake the two before it.
        let offsets = [0, SEGMENT, 2 * SEGMENT, 8];
        let (_, lines) = with_log(|| {
            let mover = rig.mover_with(Some(&gdrcopy));
            for _ in 0..3 {
                let calls = rig.run_together(&mover, offsets.map(|at| add(&device, at, 1)));
                assert_eq!(calls.stores, by_driver);
            }
            run(&mover, [add(&device, 2 * SEGMENT + PAGE, 1)]).unwrap();
            assert!(gdrcopy.count("gdr_pin_buffer") <= 3, "a refused page was asked for again");
            leaves_nothing(mover, &gdrcopy);
        });
        assert_eq!(offsets.map(|at| word(&device, at)), [3; 4]);
        assert!(lines.len() == 1 && lines[0].contains("cannot map the GPU page"), "{lines:?}");
    }
}

#[test]
fn without_a_working_library_the_driver_serves_and_the_log_says_why() {
    let rig = Rig::new(&[]);
    let no_driver = rig.stand_in.gdrcopy(&[("FAKE_GDRCOPY_FAIL", "gdr_open")]);
    for (path, reason) in [
        (no_driver.path().into(), "gdrdrv"),
        (no_driver.path().with_file_name("absent.so"), "absent.so"),
        (rig.stand_in.path().into(), "gdr_open"),
    ] {
        let options = MoverOptions { gdrcopy: Some(path), ..Default::default() };
        let ((mover, lines), device) = (with_log(|| rig.start(options)), rig.gpu.alloc(8).unwrap());
        run(&mover, [add(&device, 0, 1)]).unwrap();
        assert!(!mover.signals_by_gdrcopy() && word(&device, 0) == 1);
        assert!(lines.len() == 1 && lines[0].contains(reason), "{lines:?}");
    }
}
