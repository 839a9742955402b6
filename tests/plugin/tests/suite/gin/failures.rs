//! Ranks that are killed, and a GPU that fails.

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use rustix::process::{self, getpid, kill_process};
use weft_host::gin::{CollComm, Listener, Proxy, Signal, Version};
use weft_host::{Code, Handle, HostMemory, Memory, MemoryKind, log};
use weft_tests::{KIB, Test, assert_carries, connect_locally, until};

use super::team::{Member, Team, in_threads};
use super::{Controls, for_gin, solo};
use crate::assert_contains;

/// The ranks that live in the first process. The last one has a process to itself.
const SURVIVORS: usize = 4;

type Handles = [[u8; Handle::BYTES]];

/// Runs `victim` as the last rank, kills its process, and runs `survivor` as each of the others.
/// Afterwards, send and receive must still work, and so must a new collComm.
fn with_a_killed_rank(
    test: Test,
    victim: impl Fn(Listener, &Handles) -> Option<CollComm> + Sync,
    survivor: impl Fn(Listener, &Handles, usize) + Sync,
) {
    test.run(|rank| {
        if rank.index == 1 && !rank.is_child() {
            let status = rank.spawn_child(&[]).unwrap_err();
            return assert_eq!(status.signal(), Some(libc::SIGKILL));
        }
        let team = Team::new(Version::Rma15, MemoryKind::Host, [SURVIVORS, 1][rank.index]);
        let (mut listeners, ours) = team.listen();
        rank.tell(ours.as_flattened());
        let mut all = [ours.concat(), rank.hear()];
        all.rotate_left(rank.index);
        let handles = all.concat().as_chunks().0.to_vec();
        if rank.index == 1 {
            let _open = victim(listeners.remove(0), &handles);
            kill_process(getpid(), process::Signal::KILL).unwrap();
        }
        let net = rank.init();
        let (sender, receiver) = connect_locally(&net, 0);
        in_threads(listeners, |index, listener| survivor(listener, &handles, index));
        assert!(log::take_warnings().len() >= SURVIVORS, "each rank must say why");
        assert_carries(&sender, &receiver);
        Team { gpus: vec![None; 2], ..team }.run(Member::assert_all_to_all);
    });
}

fn pair() -> Test {
    for_gin(Test::pair())
}

#[test]
fn connect_fails_on_every_rank_when_one_is_killed() {
    with_a_killed_rank(
        pair().env("WEFT_CONNECT_TIMEOUT", "3s"),
        |listener, _| {
            std::mem::forget(listener);
            None
        },
        |listener, handles, rank| {
            let error = listener.connect(handles, rank).err().unwrap();
            assert_eq!(error.code(), Some(Code::RemoteError));
        },
    );
}

#[test]
fn registering_fails_on_every_rank_when_one_is_killed() {
    let register = |comm: &CollComm| {
        let memory: Arc<dyn Memory> = Arc::new(HostMemory::new(KIB).unwrap());
        comm.register(&memory)
    };
    with_a_killed_rank(
        pair(),
        |listener, handles| {
            let comm = listener.connect(handles, SURVIVORS).unwrap();
            // Once this registration has returned, every rank has connected.
            std::mem::forget(register(&comm).unwrap());
            Some(comm)
        },
        |listener, handles, rank| {
            let comm = listener.connect(handles, rank).unwrap();
            // The victim's death may be noticed before its last frame of the first registration
            // arrives.
            let error = register(&comm).and_then(|_first| register(&comm)).err().unwrap();
            assert_eq!(error.code(), Some(Code::RemoteError));
            let proxy = Proxy::new(&comm, 1);
            assert!(proxy.is_err() || proxy.unwrap().has_error() == Ok(Some(true)));
            comm.close().unwrap();
        },
    );
}

/// NCCL picks a collective's kernel on each rank by itself, so ranks that differ in this would hang.
#[test]
fn ranks_that_differ_in_a_setting_that_they_must_share_do_not_connect() {
    pair().env_of(1, "NCCL_BUFFSIZE", "1048576").run(|rank| {
        let (listener, handle) =
            Team::new(Version::Rma15, MemoryKind::Host, 1).context.listen(0).unwrap();
        let handles = rank.gather("handles", &handle).concat().as_chunks().0.to_vec();
        assert!(listener.connect(&handles, rank.index).is_err());
        let warnings = log::take_warnings().join("\n");
        assert_contains(&warnings, ["must agree", "NCCL_BUFFSIZE=1048576"][rank.index]);
        rank.barrier();
    });
}

#[test]
fn a_failing_gpu_fails_its_collcomm_on_every_rank_and_nothing_else() {
    solo().env("WEFT_GIN_LOOPBACK", "0").run(|rank| {
        let (net, driver) = (rank.init(), Controls::of_cuda());
        let (sender, receiver) = connect_locally(&net, 0);
        let team = Team::new(Version::Rma15, MemoryKind::Cuda, 3);
        Team { gpus: team.gpus[..1].to_vec(), ..team.clone() }.run(|bystander| {
            bystander.assert_all_to_all();
            team.run_and_leave(|mut member| {
                let signals = member.signals(1);
                member.sync();
                member.meet();
                if member.rank == 1 {
                    driver.set(c"FAKE_CUDA_FAIL", c"cuStreamSynchronize");
                    member.proxy.signal(0, 0, Signal::inc(signals.at(0))).unwrap();
                }
                let code = until(|| member.proxy.turn().err()).code().unwrap();
                let expected = if member.rank == 0 { Code::SystemError } else { Code::RemoteError };
                assert_eq!(code, expected);
                assert_eq!(member.proxy.progress().unwrap_err().code(), Some(code));
                let refused = member.proxy.signal(0, 2, Signal::inc(signals.at(0)));
                assert_eq!(refused.unwrap_err().code(), Some(code));
                assert_eq!(member.proxy.has_error(), Ok(Some(true)));
                member.meet();
                driver.set(c"FAKE_CUDA_FAIL", c"");
                drop(signals);
                member.close();
            });
            assert_contains(&log::take_warnings().join("\n"), "cuStreamSynchronize");
            bystander.assert_all_to_all();
        });
        assert_carries(&sender, &receiver);
    });
}
