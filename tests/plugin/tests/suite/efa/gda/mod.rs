//! GPU-driven GIN, through Gin v14 and v15, with the CPU in the place of NCCL's kernels.
//!
//! The ranks of a comm are threads of one process, unless one has to die.

mod failures;
mod kernel;
mod offering;
mod resources;
mod table;
mod traffic;

use std::sync::{Arc, Barrier};

use weft_host::MemoryKind::Cuda;
use weft_host::{Memory, Pattern};
use weft_tests::{GpuMemory, KIB, Rig, Test, gpu, libfabric};

use self::kernel::{Action, Kernel};
use self::table::{Comm, Contexts, Shape, Table, Window};
use super::{Variables, set};
use crate::gin::Controls;
use crate::gin::team::in_threads;

/// `test` on `profile`, with GPU-driven GIN asked for.
fn for_gda(test: Test, profile: &str, variables: Variables) -> Test {
    let test = test.on(profile, Cuda).needing("libfabric 2.6", libfabric::version() >= (2, 6));
    let is_able = !Rig::has_real_provider() || libfabric::has_gda();
    let test = test.needing("a libfabric after 2.6.0, with rdma-core 65", is_able);
    let test = test.tables(&[weft_host::Version::V12]).env("NCCL_GIN_TYPE", "5");
    variables.iter().fold(test, |test, (name, value)| set(test, name, value))
}

fn solo(profile: &str, variables: Variables) -> Test {
    for_gda(Test::solo(), profile, variables)
}

/// Connects that many ranks, all on device 0, and gives each its comm and a way to wait for the others.
fn in_ranks(table: &Table, ranks: usize, body: impl Fn(&Comm, &Barrier) + Sync) {
    let (listeners, handles): (Vec<_>, Vec<_>) =
        (0..ranks).map(|_| table.listen(0).unwrap()).unzip();
    let barrier = Barrier::new(ranks);
    in_threads(listeners, |rank, listener| {
        gpu().make_current().unwrap();
        let comm = listener.connect(&handles, rank).unwrap();
        body(&comm, &barrier);
        barrier.wait();
    });
}

/// Fills the pool of pinned buffers, which never shrinks, so that later checks for leaks do not
/// count them. Two ranks hold one buffer each at the same time, which is the most that they ever
/// need.
fn fill_the_pool(table: &Table) {
    let driver = Controls::of_cuda();
    driver.set(c"FAKE_CUDA_WAIT_US", c"100000");
    in_ranks(table, 2, |comm, _| drop(comm.create(Shape::SMALL).unwrap()));
    driver.set(c"FAKE_CUDA_WAIT_US", c"0");
}

fn gpu_memory(size: usize, pattern: Pattern) -> Arc<dyn Memory> {
    let memory: Arc<dyn Memory> = Arc::new(GpuMemory(gpu().alloc(size).unwrap()));
    pattern.fill(&*memory, 0..size);
    memory
}

/// Has every rank put to every rank through each of the `contexts`, with signal 0, and checks the data.
fn assert_all_to_all(comm: &Comm, contexts: &Contexts, barrier: &Barrier) {
    const SIZE: usize = 2 * KIB + 3;
    let (me, ranks, count) = (comm.rank, comm.ranks, contexts.shape.contexts as usize);
    let window = || comm.register(&gpu_memory(count * ranks * SIZE, Pattern::Blank)).unwrap();
    let (from, to) = (window(), window());
    let start = |context: usize, rank: usize| (context * ranks + rank) * SIZE;
    let pattern =
        |context, from, to: usize| Pattern::Seeded((start(context, from) * ranks + to) as u64);
    let pairs = || (0..count).flat_map(|context| (0..ranks).map(move |peer| (context, peer)));
    for (context, peer) in pairs() {
        let (own, theirs) = (start(context, peer), start(context, me));
        pattern(context, me, peer).fill(&*from.memory, own..own + SIZE);
        contexts.kernel(context).put(peer, (&to, theirs), (&from, own), SIZE, Action::signal(0));
    }
    for kernel in (0..count).map(|context| contexts.kernel(context)) {
        kernel.await_signal(0, ranks as u64);
        kernel.reset_signal(0);
        kernel.flush();
    }
    for (context, peer) in pairs() {
        let own = start(context, peer);
        pattern(context, peer, me).check(&*to.memory, own..own + SIZE).unwrap();
    }
    barrier.wait();
}
