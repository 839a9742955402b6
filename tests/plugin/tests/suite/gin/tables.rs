//! The four tables, and the ways in which NCCL's releases set them up.

use std::ptr::null_mut;
use std::thread;
use std::time::Duration;

use weft_host::gin::{Listener, Place, Signal, Transfer, Version, raw::Offer};
use weft_host::{Memory, MemoryKind, Pattern, Properties};
use weft_tests::{Footprint, KIB, assert_carries, connect_locally};

use super::solo;
use super::team::{Member, Team, assert_holds, during_setup, load, on_both_kinds, on_tables};
use crate::assert_contains;

/// Far longer than a simulated NIC waits for an answer.
const LATENESS: Duration = Duration::from_millis(700);

#[test]
fn every_table_has_the_net_tables_name_and_devices() {
    solo().run(|rank| {
        let _running = rank.init();
        for table in Version::ALL {
            let (gin, layout) = (load(table).init(1).unwrap(), table.properties_layout());
            // SAFETY: the library is the plugin under test.
            let net = unsafe { weft_host::Plugin::load(weft_tests::artifacts::library(), layout) };
            let net = net.unwrap().init(1).unwrap();
            assert_eq!(gin.table().name(), net.table().name());
            assert_eq!(gin.devices(), net.devices());
            for device in 0..gin.devices().unwrap() {
                let net_device_type = Some(nccl_sys::NCCL_NET_DEVICE_GIN_PROXY);
                let expected = Properties { net_device_type, ..net.properties(device).unwrap() };
                let found = gin.properties(device).unwrap();
                assert_eq!((&found, &found.unwritten[..]), (&expected, &[][..]), "{table}");
                // `max_recvs` sizes NCCL's rings, which need a power of two.
                assert!(u32::try_from(found.max_recvs).unwrap().is_power_of_two());
            }
        }
    });
}

#[test]
fn members_that_some_release_would_misuse_are_null() {
    solo().run(|_| {
        let members = |table| load(table).table().optional_members().join(" ");
        for table in [Version::Gin11, Version::Gin12] {
            assert_eq!(members(table), "");
        }
        assert_eq!(members(Version::Gin13), "createContext destroyContext");
        for table in [Version::Rma14, Version::Rma15] {
            assert_eq!(members(table), "createContext destroyContext queryLastError");
        }
    });
}

#[test]
fn every_table_carries_an_all_to_all_without_the_net_table() {
    solo().run(|_| on_tables(&Version::ALL, 3, Member::assert_all_to_all));
}

#[test]
fn groups_of_one_to_eight_ranks_carry_an_all_to_all() {
    solo().run(|rank| {
        let _running = rank.init();
        for ranks in [1, 2, 5, 8] {
            on_both_kinds(ranks, Member::assert_all_to_all);
        }
    });
}

#[test]
fn a_later_communicator_of_gin_v11_works_with_a_null_ctx() {
    solo().run(|_| {
        let plugin = load(Version::Gin11);
        let [first, later] = [1, 2].map(|comm_id| plugin.init(comm_id).unwrap());
        first.finalize().unwrap();
        let team = Team { context: later, kind: MemoryKind::Host, gpus: vec![None; 2] };
        team.run(Member::assert_all_to_all);
        team.context.finalize().unwrap();
    });
}

#[test]
fn the_host_api_connects_with_the_net_tables_ctx() {
    solo().run(|rank| {
        let net = rank.init();
        Team::new(Version::Rma14, MemoryKind::Cuda, 2).run_connecting(
            |listener, handles, rank| listener.connect_for_host_api(&net, handles, rank),
            |mut member| member.assert_all_to_all(),
        );
    });
}

#[test]
fn finalizing_too_often_stops_neither_gin_nor_the_net_table() {
    solo().run(|rank| {
        let (net, team) = (rank.init(), Team::new(Version::Rma15, MemoryKind::Host, 2));
        let (sender, receiver) = connect_locally(&net, 0);
        team.run(|member| {
            for _ in 0..3 {
                // SAFETY: the plugin takes a null ctx.
                unsafe { member.comm.table().finalize(null_mut()) }.unwrap();
            }
            member.assert_all_to_all();
        });
        team.context.finalize().unwrap();
        assert_carries(&sender, &receiver);
    });
}

#[test]
fn finalize_leaves_no_thread_or_descriptor_and_init_works_again() {
    solo().run(|_| {
        let (_loaded, before) = (load(Version::Rma15), Footprint::take());
        for table in Version::ALL {
            let team = Team::new(table, MemoryKind::Cuda, 2);
            team.run(|member| {
                member.assert_all_to_all();
                assert_contains(&before.additions().join("\n"), "weft-gin");
            });
            team.context.finalize().unwrap();
            before.assert_nothing_left();
        }
    });
}

#[test]
fn the_array_of_inline_values_may_be_unaligned_and_freed_before_it_is_deregistered() {
    solo().run(|_| {
        Team::new(Version::Rma14, MemoryKind::Cuda, 2).run(|member| {
            let (to, signals) = (member.window(8, Pattern::Blank), member.signals(1));
            let (array, start) = (weft_host::HostMemory::new(4 * KIB).unwrap(), 24);
            Pattern::Seeded(1).fill(&array, start..start + 8);
            let (data, kind) = (array.address().wrapping_add(start).cast(), array.kind().raw());
            let offer = Offer { data, size: KIB, kind, flags: 0, fd: None };
            let (comm, mut handle) = (member.comm.clone(), null_mut());
            // SAFETY: the memory is live, and the handle stays registered while it is used.
            let from = unsafe {
                comm.table().reg_mr_sym(comm.raw(), offer, &mut handle, null_mut()).unwrap();
                Place::from_raw(handle, 0)
            };
            let put = Transfer::new(from, member.next(), to.at(0), 8);
            member.proxy.put_signal(0, put, Signal::inc(signals.at(0))).unwrap();
            member.await_signal(&signals, 0, 1);
            assert_holds(to.memory(), Pattern::Seeded(1));
            member.sync();
            drop(array);
            // SAFETY: the handle is this collComm's.
            unsafe { comm.table().dereg_mr_sym(comm.raw(), handle) }.unwrap();
        });
    });
}

#[test]
fn a_rank_that_is_late_to_connect_and_to_register_is_waited_for() {
    solo().run(|_| {
        let dawdle = |rank| thread::sleep(if rank == 1 { LATENESS } else { Duration::ZERO });
        let connect = |listener: Listener, handles: &[_], rank| {
            dawdle(rank);
            listener.connect(handles, rank)
        };
        Team::new(Version::Rma15, MemoryKind::Host, 3).run_connecting(connect, |mut member| {
            dawdle(member.rank);
            member.assert_all_to_all();
        });
    });
}

#[test]
fn windows_are_registered_while_the_proxy_thread_runs() {
    const PUTS: u64 = 200;
    solo().run(|_| {
        on_both_kinds(3, |member| {
            let from = member.window(20 * KIB, Pattern::Seeded(1));
            let (to, signals) = (member.window(20 * KIB, Pattern::Blank), member.signals(1));
            let (comm, gpu) = (member.comm.clone(), member.gpu.clone());
            let memory = member.memory(KIB, Pattern::Blank);
            let register = || during_setup(gpu.as_ref(), || comm.register(&memory));
            thread::scope(|scope| {
                scope.spawn(|| (0..10).for_each(|_| register().unwrap().deregister().unwrap()));
                let put = Transfer::new(from.at(0), member.next(), to.at(0), 20 * KIB);
                for _ in 0..PUTS {
                    member.proxy.put_signal(0, put, Signal::inc(signals.at(0))).unwrap();
                    member.proxy.turn().unwrap();
                }
                member.await_signal(&signals, 0, PUTS);
                member.sync();
            });
            assert_holds(to.memory(), Pattern::Seeded(1));
        });
    });
}
