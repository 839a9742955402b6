//! Each call to libfabric and to CUDA fails in turn, in a whole life of the plugin. That may end in
//! an error, but not in a hang, a crash, wrong bytes or a leak.

use std::iter;
use std::time::Duration;

use weft_host::MemoryKind::Cuda;
use weft_host::{Code, Context, Handle, Pattern, Result, log};
use weft_profiles::Profile;
use weft_tests::{KIB, Rank, Test, gpu};

use super::holdings::Holdings;
use super::party::{self, Party};
use super::shim::Shim;
use super::{Fabric, best_kind, efa_profile, wait, with_settings};
use crate::gin::for_gin;

/// Each of this many first calls of a function fails. Past them the gaps grow, since
/// only the posting of buffers and polling come so often.
const EVERY_CALL_UP_TO: u64 = 24;
/// A failure anywhere in this many polls is much like any other.
const LAST_CALL: u64 = 600;

/// It has two rails where it can. The simulated one needs the flush.
fn machine(fabric: Fabric) -> Test {
    let test = match fabric {
        Fabric::Tcp => for_gin(Test::solo().only_on_tcp()),
        Fabric::Efa => {
            let profile = if fabric.is_simulated() { "p6e-gb200" } else { efa_profile() };
            let hidden_ms = if Profile::named(profile).unwrap().needs_flush { "5" } else { "0" };
            Test::solo().on(profile, best_kind(profile)).env("EFA_SIM_HIDE_MS", hidden_ms)
        }
    };
    // One process lives hundreds of lives, perhaps on a busy machine.
    let test = test.allowing(Duration::from_secs(180));
    with_settings(test.env("WEFT_MIN_STRIPE_SIZE", "8KiB"))
        .env("WEFT_RAILS", "2")
        .env("WEFT_DISABLE_GDRCOPY", "1")
}

fn send_and_receive(rank: &Rank) -> Result<()> {
    gpu().make_current().unwrap();
    let context = rank.load().init(1)?;
    let takes_gpu_memory = context.properties(0)?.ptr_support & nccl_sys::NCCL_PTR_CUDA != 0;
    let kinds = super::KINDS.map(|kind| if takes_gpu_memory { kind } else { super::KINDS[0] });
    exchange(&context, kinds)?;
    context.finalize()
}

/// An eager message from host memory and a striped one, both into memory of the second kind.
fn exchange(context: &Context, kinds: [weft_host::MemoryKind; 2]) -> Result<()> {
    let (listener, handle) = context.listen(0)?;
    let (mut handle, mut sender, mut receiver) = (Handle::from(handle.bytes()), None, None);
    wait(|| {
        if sender.is_none() {
            sender = context.connect(0, &mut handle)?;
        }
        if receiver.is_none() {
            receiver = listener.accept()?;
        }
        Ok(sender.is_some() && receiver.is_some())
    })?;
    let (sender, receiver) = (sender.unwrap(), receiver.unwrap());
    for (kind, size) in kinds.into_iter().zip([KIB, 20 * KIB]) {
        let [from, to] = [kind, kinds[1]].map(|kind| party::memory(kind, size));
        Pattern::Seeded(1).fill(&*from, 0..size);
        let (source, target) = (sender.register(&from, 0..size)?, receiver.register(&to, 0..size)?);
        let (mut sending, mut receiving, mut done) = (None, None, [false; 2]);
        wait(|| {
            match &mut sending {
                None => sending = sender.isend(source.region(0..size))?,
                Some(request) => done[0] = done[0] || sender.test(request)?.is_some(),
            }
            match &mut receiving {
                None => receiving = receiver.irecv(&[target.region(0..size)])?,
                Some(request) => done[1] = done[1] || receiver.test(request)?.is_some(),
            }
            Ok(done == [true; 2])
        })?;
        if let Some(mut flush) = receiver.iflush(&[target.region(0..size)])? {
            wait(|| Ok(receiver.test(&mut flush)?.is_some()))?;
        }
        Pattern::Seeded(1).check(&*to, 0..size).unwrap();
    }
    Ok(())
}

fn gin(_: &Rank) -> Result<()> {
    Party::alone(Cuda)?.run(1)
}

type Life = fn(&Rank) -> Result<()>;

/// Runs lives in which a call fails, and checks what each leaves behind.
struct Sweep<'a> {
    rank: &'a Rank,
    life: Life,
    before: Holdings,
    failures: usize,
}

impl<'a> Sweep<'a> {
    fn new(rank: &'a Rank, life: Life) -> Self {
        life(rank).unwrap();
        log::take();
        Self { rank, life, before: Holdings::take(rank), failures: 0 }
    }

    /// Fails each call of `name`. `arm` picks one, and `disarm` says whether that has come.
    fn through(&mut self, name: &str, arm: impl Fn(u64), disarm: impl Fn() -> bool) {
        let next = |&nth: &u64| Some(if nth < EVERY_CALL_UP_TO { nth + 1 } else { nth * 3 / 2 });
        for nth in iter::successors(Some(1), next).take_while(|&nth| nth <= LAST_CALL) {
            let mut has_come = self.live(name, nth, &arm, &disarm);
            // A failure may lead to a slower path, whose pinned buffers are kept for good. A leak
            // grows again.
            if self.before.forgive_cuda_allocations() {
                has_come |= self.live(name, nth, &arm, &disarm);
            }
            self.before.assert_same(self.rank);
            if !has_come {
                return;
            }
            self.failures += 1;
        }
    }

    /// One life, and whether it came to the call that fails.
    fn live(&self, name: &str, nth: u64, arm: impl Fn(u64), disarm: impl Fn() -> bool) -> bool {
        eprintln!("-- call {nth} of {name} fails");
        arm(nth);
        let (outcome, warnings) = ((self.life)(self.rank), log::take_warnings());
        let has_come = disarm();
        if let Err(error) = outcome {
            let is_proper = !matches!(error.code(), None | Some(Code::InternalError));
            assert!(has_come && is_proper, "{error}");
            assert!(!warnings.is_empty(), "no warning explains this: {error}");
        }
        has_come
    }

    fn finish(self, least_failures: usize) {
        assert!(self.failures >= least_failures, "only {} calls failed", self.failures);
        (self.life)(self.rank).unwrap();
        log::take();
    }
}

fn fail_the_simulator(life: Life) {
    machine(Fabric::Efa).run(|rank| {
        let (mut sweep, network) = (Sweep::new(rank, life), rank.network());
        for name in efa_sim_fi::CALLS.split_whitespace() {
            let failed = std::cell::Cell::new(0);
            let arm = |nth| {
                failed.set(network.failed_calls());
                network.inject(&format!("call {name} {nth}")).unwrap();
            };
            sweep.through(name, arm, || {
                network.inject("clear").unwrap();
                network.failed_calls() > failed.get()
            });
        }
        sweep.finish(50);
    });
}

fn fail_through(shim: Shim, test: Test, life: Life, least_failures: usize) {
    shim.under(test).run(|rank| {
        let (shim, mut sweep) = (shim.load(), Sweep::new(rank, life));
        for (index, name) in (0..).map_while(|index| Some((index, shim.name(index)?))) {
            sweep.through(name, |nth| _ = shim.arm(index, nth), || shim.arm(index, 0) == 0);
        }
        sweep.finish(least_failures);
    });
}

fn fail_libfabric(fabric: Fabric, life: Life) {
    match fabric.is_simulated() {
        true => fail_the_simulator(life),
        false => fail_through(Shim::Libfabric, machine(fabric), life, 50),
    }
}

on_both_fabrics! {
    each_libfabric_call_may_fail_under_send_and_receive:
        |fabric| fail_libfabric(fabric, send_and_receive);
    each_libfabric_call_may_fail_under_gin: |fabric| fail_libfabric(fabric, gin);
    each_cuda_call_may_fail_under_gin: |fabric| fail_through(Shim::Cuda, machine(fabric), gin, 20);
}

/// On tcp, send and receive take host memory only.
#[test]
fn each_cuda_call_may_fail_under_send_and_receive() {
    let test = machine(Fabric::Efa).only_on_simulator();
    fail_through(Shim::Cuda, test, send_and_receive, 20);
}
