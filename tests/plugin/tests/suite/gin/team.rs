//! Runs the ranks of a collComm as threads.
//!
//! As in NCCL, a rank has its GPU's context only while it connects and registers. It posts, polls
//! and closes with none, and must still have none afterwards.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;

use weft_host::gin::{CollComm, Context, Listener, Plugin, Proxy, Signal, Transfer};
use weft_host::gin::{Version, Window};
use weft_host::{Handle, HostMemory, Memory, MemoryKind, Pattern, Result};
use weft_test_gpu::Cuda;
use weft_tests::{GpuMemory, KIB, artifacts, until};

pub const KINDS: [MemoryKind; 2] = [MemoryKind::Host, MemoryKind::Cuda];
/// The streams of each rank's proxy.
pub const STREAMS: i32 = 4;
pub const WORD: usize = size_of::<u64>();

pub static CUDA: LazyLock<Cuda> = LazyLock::new(|| Cuda::load(None).unwrap());

pub type Gpu = weft_test_gpu::Context;

pub fn load(table: Version) -> Plugin {
    // SAFETY: the library is the plugin under test.
    unsafe { Plugin::load(artifacts::library(), table) }.unwrap()
}

/// Runs `body` with each kind of window, on each of the `tables`.
pub fn on_tables(tables: &[Version], ranks: usize, body: impl Fn(&mut Member) + Sync) {
    let teams = tables.iter().flat_map(|&table| KINDS.map(|kind| Team::new(table, kind, ranks)));
    // All are made first, so that the plugin starts only once.
    teams.collect::<Vec<_>>().iter().for_each(|team| team.run(&body));
}

/// Runs `body` with each kind of window, on the newest table.
pub fn on_both_kinds(ranks: usize, body: impl Fn(&mut Member) + Sync) {
    on_tables(&[Version::Rma15], ranks, body);
}

/// What a collComm is made from.
#[derive(Clone)]
pub struct Team {
    pub context: Context,
    /// Where windows lie, unless a test says otherwise.
    pub kind: MemoryKind,
    /// By rank, the context that is current during setup.
    pub gpus: Vec<Option<Gpu>>,
}

impl Team {
    /// Ranks with host windows have no GPU. The others share GPU 0.
    pub fn new(table: Version, kind: MemoryKind, ranks: usize) -> Self {
        let gpu = (kind == MemoryKind::Cuda).then(|| weft_tests::gpu().clone());
        Self { context: load(table).init(1).unwrap(), kind, gpus: vec![gpu; ranks] }
    }

    /// Runs `body` in every rank, and closes in good order.
    pub fn run(&self, body: impl Fn(&mut Member) + Sync) {
        self.run_and_leave(|mut member| {
            body(&mut member);
            member.sync();
            assert_ne!(member.proxy.has_error().unwrap(), Some(true));
            member.meet();
            member.close();
        });
    }

    /// Runs `body` in every rank, which closes when it likes.
    pub fn run_and_leave(&self, body: impl Fn(Member) + Sync) {
        self.run_connecting(|listener, handles, rank| listener.connect(handles, rank), body);
    }

    /// Like [`Self::run_and_leave`], but each rank connects by calling `connect`.
    pub fn run_connecting(
        &self,
        connect: impl Fn(Listener, &[[u8; Handle::BYTES]], usize) -> Result<CollComm> + Sync,
        body: impl Fn(Member) + Sync,
    ) {
        let (table, ranks) = (self.context.table().version(), self.gpus.len());
        eprintln!("-- {table}, {ranks} ranks, {:?} windows", self.kind);
        let arrivals = Arc::new(AtomicUsize::new(0));
        let (listeners, handles) = self.listen();
        in_threads(listeners, |rank, listener| {
            let gpu = self.gpus[rank].clone();
            let comm = during_setup(gpu.as_ref(), || connect(listener, &handles, rank)).unwrap();
            let proxy = during_setup(gpu.as_ref(), || Proxy::new(&comm, STREAMS)).unwrap();
            let (kind, arrivals, windows) = (self.kind, arrivals.clone(), Vec::new());
            body(Member { rank, ranks, kind, gpu, proxy, windows, comm, arrivals, meetings: 0 });
            assert_no_context();
        });
    }

    /// A listener and a handle for each rank.
    pub fn listen(&self) -> (Vec<Listener>, Vec<[u8; Handle::BYTES]>) {
        let listen = |gpu: &Option<Gpu>| during_setup(gpu.as_ref(), || self.context.listen(0));
        self.gpus.iter().map(|gpu| listen(gpu).unwrap()).unzip()
    }
}

/// Gives each of `items`, with its index, to a thread of its own.
pub fn in_threads<T: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(usize, T) + Sync) {
    thread::scope(|scope| {
        for (index, item) in items.into_iter().enumerate() {
            let (thread, work) = (thread::Builder::new().name(format!("rank {index}")), &work);
            thread.spawn_scoped(scope, move || work(index, item)).unwrap();
        }
    });
}

/// Runs `work` with the context of `gpu` current, or none, and checks that it leaves it so.
pub fn during_setup<T>(gpu: Option<&Gpu>, work: impl FnOnce() -> T) -> T {
    assert_no_context();
    gpu.inspect(|gpu| gpu.make_current().unwrap());
    let result = work();
    assert_eq!(CUDA.current().unwrap(), gpu.map(Gpu::handle), "the current context changed");
    CUDA.clear_current().unwrap();
    result
}

#[track_caller]
fn assert_no_context() {
    assert_eq!(CUDA.current().unwrap(), None, "a context was left on this thread");
}

/// One rank. Its methods that make a window are collective.
pub struct Member {
    pub rank: usize,
    pub ranks: usize,
    pub kind: MemoryKind,
    pub gpu: Option<Gpu>,
    pub proxy: Proxy,
    /// The windows that stay registered until the end.
    windows: Vec<Arc<Window>>,
    pub comm: CollComm,
    arrivals: Arc<AtomicUsize>,
    meetings: usize,
}

impl Member {
    pub fn table(&self) -> Version {
        self.comm.table().version()
    }

    pub fn next(&self) -> usize {
        (self.rank + 1) % self.ranks
    }

    /// Memory of the member's kind that holds `pattern`.
    pub fn memory(&self, size: usize, pattern: Pattern) -> Arc<dyn Memory> {
        let memory: Arc<dyn Memory> = match self.kind {
            MemoryKind::Host => Arc::new(HostMemory::new(size).unwrap()),
            MemoryKind::Cuda => {
                Arc::new(GpuMemory(self.gpu.as_ref().unwrap().alloc(size).unwrap()))
            }
        };
        pattern.fill(&*memory, 0..size);
        memory
    }

    /// Runs `work` as NCCL runs a registration.
    pub fn setup<T>(&self, work: impl FnOnce(&CollComm) -> T) -> T {
        during_setup(self.gpu.as_ref(), || work(&self.comm))
    }

    /// A window for the test to deregister.
    pub fn register(&self, memory: &Arc<dyn Memory>) -> Window {
        self.setup(|comm| comm.register(memory)).unwrap()
    }

    /// Keeps `window` registered until every rank is done.
    pub fn keep(&mut self, window: Window) -> Arc<Window> {
        let window = Arc::new(window);
        self.windows.push(window.clone());
        window
    }

    /// A window that holds `pattern`.
    pub fn window(&mut self, size: usize, pattern: Pattern) -> Arc<Window> {
        self.keep(self.register(&self.memory(size, pattern)))
    }

    /// A window of zeroed signals.
    pub fn signals(&mut self, words: usize) -> Arc<Window> {
        let memory = self.memory(words * WORD, Pattern::Blank);
        memory.write(0, &vec![0; words * WORD]);
        self.keep(self.setup(|comm| comm.register_signals(&memory)).unwrap())
    }

    /// Turns the proxy until `is_done`.
    #[track_caller]
    pub fn turn_until(&mut self, mut is_done: impl FnMut(&Proxy) -> bool) {
        until(|| self.proxy.turn().map(|()| is_done(&self.proxy).then_some(())).transpose())
            .unwrap();
        assert_no_context();
    }

    /// Waits for this rank's requests.
    #[track_caller]
    pub fn drain(&mut self) {
        self.turn_until(|proxy| proxy.outstanding() == 0);
    }

    /// Waits for the signal at `offset` to reach `value`, which it must not pass.
    #[track_caller]
    pub fn await_signal(&mut self, window: &Window, offset: usize, value: u64) {
        self.turn_until(|_| window.memory().word(offset) >= value);
        assert_eq!(window.memory().word(offset), value, "the signal at {offset}");
    }

    /// Waits until every rank's requests are done, and turns meanwhile.
    #[track_caller]
    pub fn sync(&mut self) {
        self.drain();
        let have_all_come = self.arrive();
        self.turn_until(|_| have_all_come());
    }

    /// Waits for every rank, without calling the plugin.
    #[track_caller]
    pub fn meet(&mut self) {
        let have_all_come = self.arrive();
        until(|| have_all_come().then_some(()));
    }

    /// Marks this rank as having arrived, and returns a function that tells whether all ranks have.
    pub fn arrive(&mut self) -> impl Fn() -> bool + use<> {
        self.meetings += 1;
        self.arrivals.fetch_add(1, Ordering::SeqCst);
        let (arrivals, due) = (self.arrivals.clone(), self.meetings * self.ranks);
        move || arrivals.load(Ordering::SeqCst) >= due
    }

    /// Has every rank put to every rank, itself included, in new windows that it then frees.
    pub fn assert_all_to_all(&mut self) {
        const SIZE: usize = 20 * KIB + 3;
        let (me, ranks, kept) = (self.rank, self.ranks, self.windows.len());
        let pattern = |from: usize, to: usize| Pattern::Seeded((from * ranks + to) as u64);
        let slot = |rank: usize| rank * SIZE..(rank + 1) * SIZE;
        let [from, to] = [(); 2].map(|()| self.window(ranks * SIZE, Pattern::Blank));
        let signals = self.signals(1);
        for peer in 0..ranks {
            pattern(me, peer).fill(&**from.memory(), slot(peer));
            let put = Transfer::new(from.at(peer * SIZE), peer, to.at(me * SIZE), SIZE);
            self.proxy.put_signal(0, put, Signal::inc(signals.at(0))).unwrap();
        }
        self.await_signal(&signals, 0, ranks as u64);
        for peer in 0..ranks {
            pattern(peer, me).check(&**to.memory(), slot(peer)).unwrap();
        }
        self.sync();
        drop((from, to, signals));
        deregister(self.windows.drain(kept..));
    }

    /// Closes in the order of NCCL 2.30.7: the context goes before its windows.
    pub fn close(self) {
        self.proxy.destroy().unwrap();
        deregister(self.windows);
        self.comm.close().unwrap();
    }
}

fn deregister(windows: impl IntoIterator<Item = Arc<Window>>) {
    for window in windows {
        Arc::into_inner(window).expect("the test still holds a window").deregister().unwrap();
    }
}

/// Checks that all of `memory` holds `pattern`.
#[track_caller]
pub fn assert_holds(memory: &Arc<dyn Memory>, pattern: Pattern) {
    pattern.check(&**memory, 0..memory.size()).unwrap();
}
