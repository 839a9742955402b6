//! What NCCL sees before it connects: the name, `init`, and the devices.

use std::collections::BTreeSet;
use std::ptr::null_mut;

use nccl_sys::{NCCL_MAX_NET_SIZE_BYTES, NCCL_NET_DEVICE_HOST, NCCL_PTR_CUDA, NCCL_PTR_HOST};
use weft_host::{Code, Properties, log};
use weft_tests::{Footprint, Rank, Rig, Test, assert_carries, connect_locally};

use crate::{NEW_AND_OLD, assert_contains, assert_fails, init_line};

#[test]
fn the_name_is_weft_before_init() {
    let check = |rank: &Rank| assert_eq!(rank.load().table().name().unwrap(), "Weft");
    Test::solo().run(check);
    for other in ["Weft", "Socket", "IB", ""] {
        Test::solo().env("NCCL_NET", other).run(check);
    }
}

#[test]
fn it_answers_to_the_names_of_aws_ofi_nccl() {
    for wanted in ["Libfabric", "AWS Libfabric", "OFI", "ofi", "aws libfabric"] {
        Test::solo().env("NCCL_NET", wanted).run(|rank| {
            let name = rank.load().table().name().unwrap();
            assert!(name.eq_ignore_ascii_case(wanted), "the name is {name}");
        });
    }
}

#[test]
fn members_that_it_does_not_serve_are_null() {
    Test::solo().run(|rank| {
        let mut members = rank.load().table().optional_members();
        members.retain(|&member| member != "setNetAttr");
        assert_eq!(members, ["regMrDmaBuf"]);
    });
}

#[test]
fn loading_alone_starts_nothing() {
    Test::solo().run(|rank| {
        let before = Footprint::take();
        let _plugin = rank.load();
        before.assert_nothing_left();
        before.assert_same_environment();
    });
}

#[test]
fn init_logs_one_line_and_the_plugin_then_works() {
    Test::solo().env("WEFT_RAILS", "2").isolated().run(|rank| {
        let (context, rig) = (rank.init(), Rig::current());
        let log = log::take();
        assert!(log.iter().all(|line| line.level != log::Level::Warn));
        let line = init_line(&log);
        assert_contains(line, &format!("provider {},", rig.provider()));
        assert_contains(line, &format!(", {} device", context.devices().unwrap()));
        assert_contains(line, ", 2 rails");
        let gpudirect = if rig.has_gpudirect() { "on" } else { "off (" };
        assert_contains(line, &format!(", GPUDirect {gpudirect}"));
        if matches!(rig, Rig::Tcp) {
            assert_contains(line, ", fabric 127.0.0.");
        }
        let (_, version) = line.split_once(", libfabric ").unwrap();
        assert!(version.starts_with("1.") || version.starts_with("2."), "{line}");

        let (sender, receiver) = connect_locally(&context, 0);
        assert_carries(&sender, &receiver);
    });
}

#[test]
fn every_property_is_written_and_fit_for_nccl() {
    Test::solo().run(|rank| {
        let context = rank.init();
        let count = context.devices().unwrap();
        assert!(count >= 1);
        let mut names = BTreeSet::new();
        for device in 0..count {
            let properties = context.properties(device).unwrap();
            assert_fit(device, &properties);
            assert_eq!(context.properties(device).unwrap(), properties);
            assert!(names.insert(properties.name), "a name repeats: {names:?}");
        }
    });
}

fn assert_fit(device: i32, it: &Properties) {
    assert_eq!(it.unwritten, [""; 0]);
    assert!(it.name.as_ref().is_some_and(|name| !name.is_empty()));
    assert_ne!(it.ptr_support & NCCL_PTR_HOST, 0);
    let takes_cuda = it.ptr_support & NCCL_PTR_CUDA != 0;
    assert_eq!(takes_cuda, Rig::current().has_gpudirect());
    assert!(it.speed_mbps > 0 && it.latency_us >= 0.0 && it.max_comms > 0, "{it:?}");
    assert_eq!(it.max_recvs, 8);
    // A field that the table lacks is `None`.
    assert!(it.net_device_type.is_none_or(|kind| kind == NCCL_NET_DEVICE_HOST));
    assert!(matches!(it.net_device_version, None | Some(0)));
    assert!(matches!(it.reg_is_global, None | Some(0)));
    assert!(matches!(it.force_flush, None | Some(0 | 1)));
    assert!(it.members.as_ref().is_none_or(|members| *members == [device]));
    let allowed = 1 << 30..=NCCL_MAX_NET_SIZE_BYTES;
    assert!(it.max_p2p_bytes.is_none_or(|size| allowed.contains(&size)));
    assert!(matches!(it.max_multi_request_size, None | Some(1)));
    assert!(matches!((it.rail_id, it.plane_id), (None, None) | (Some(-1..), Some(-1..))));
}

#[test]
fn one_interface_is_one_device_however_many_rails_it_has() {
    let test = Test::solo().only_on_tcp().env("WEFT_RAILS", "4");
    test.run(|rank| assert_eq!(rank.init().devices().unwrap(), 1));
}

/// Checks that `init` fails with one warning, which mentions `cause`, and leaves no trace.
fn assert_declines(rank: &Rank, cause: &str) {
    let (plugin, before) = (rank.load(), Footprint::take());
    let error = plugin.init(1).err().expect("init succeeded");
    assert_eq!(error.code(), Some(Code::SystemError));
    let warnings = log::take_warnings();
    assert_eq!(warnings.len(), 1, "{warnings:#?}");
    assert_contains(&warnings[0], cause);
    before.assert_nothing_left();
    before.assert_same_environment();
    // SAFETY: NCCL 2.28.3 to 2.29.3 make this very call after a failed `init`.
    unsafe { plugin.table().finalize(null_mut()) }.unwrap();
}

#[test]
fn init_declines_without_libfabric() {
    for path in ["/nowhere/libfabric.so.1", "/dev/null", "libm.so.6"] {
        // A rank cannot ask a libfabric that is not there whether it takes GPU buffers.
        let test = Test::solo().env("PLUGIN_TEST_BUFFERS", "host");
        let test = test.env("WEFT_LIBFABRIC", path).isolated();
        test.run(|rank| {
            // The plugin tries the NICs' files to explain itself, and from then on the emulated device keeps a socket.
            if weft_tests::Rig::has_real_provider() {
                std::fs::File::open("/dev/infiniband/uverbs0").unwrap();
            }
            assert_declines(rank, path);
        });
    }
}

#[test]
fn init_declines_without_a_provider() {
    let test = Test::solo().env("FI_PROVIDER", "nonesuch");
    (test.tables(&NEW_AND_OLD).isolated()).run(|rank| assert_declines(rank, "FI_PROVIDER"));
}

#[test]
fn init_declines_when_the_named_interface_is_missing() {
    let test = Test::solo().only_on_tcp().env("FI_TCP_IFACE", "nonesuch0");
    (test.tables(&NEW_AND_OLD).isolated()).run(|rank| assert_declines(rank, "FI_TCP_IFACE"));
}

#[test]
fn a_failed_init_does_not_spoil_the_next() {
    Test::solo().tables(&NEW_AND_OLD).isolated().run(|rank| {
        let (plugin, name) = (rank.load(), "WEFT_LIBFABRIC");
        let real = std::env::var_os(name).unwrap_or_default();
        // SAFETY: no other thread is running.
        unsafe { std::env::set_var(name, "/nowhere/libfabric.so.1") };
        assert_fails(Code::SystemError, plugin.init(1));
        // SAFETY: a failed `init` leaves no thread.
        unsafe { std::env::set_var(name, real) };
        let (sender, receiver) = connect_locally(&plugin.init(2).unwrap(), 0);
        assert_carries(&sender, &receiver);
    });
}
