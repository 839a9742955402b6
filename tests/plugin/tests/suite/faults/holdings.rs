//! What a fault could make the plugin leak.

use weft_tests::{Footprint, Rank, Rig};

use crate::gin::Controls;

const ALLOCATIONS: &str = "CUDA allocations";

/// The threads, descriptors, NIC objects and CUDA objects of this process at one moment.
pub struct Holdings {
    footprint: Footprint,
    objects: Vec<(&'static str, u64)>,
    heap_bytes: usize,
}

impl Holdings {
    pub fn take(rank: &Rank) -> Self {
        Self { footprint: Footprint::take(), objects: objects(rank), heap_bytes: heap_bytes() }
    }

    #[track_caller]
    pub fn assert_same(&self, rank: &Rank) {
        self.footprint.assert_nothing_left();
        assert_eq!(objects(rank), self.objects);
    }

    /// Takes the CUDA allocations of this moment as the norm, and says if that is a change.
    pub fn forgive_cuda_allocations(&mut self) -> bool {
        let now = Controls::of_cuda().count(c"allocations");
        let held = self.objects.iter_mut().find(|(name, _)| *name == ALLOCATIONS).unwrap();
        std::mem::replace(&mut held.1, now) != now
    }

    /// How much more of the heap is in use, by the plugin, libfabric and the test together.
    pub fn heap_growth(&self) -> usize {
        heap_bytes().saturating_sub(self.heap_bytes)
    }
}

fn objects(rank: &Rank) -> Vec<(&'static str, u64)> {
    let mut objects = Vec::new();
    let is_simulated = !matches!(Rig::current(), Rig::Tcp);
    if is_simulated {
        let nics = rank.network().all_counts();
        let total =
            |count: fn(&efa_sim_fi::Counts) -> u64| nics.iter().map(|nic| count(&nic.2)).sum();
        objects.extend([
            ("queue pairs", total(|it| it.qps)),
            ("completion queues", total(|it| it.cqs)),
            ("registrations", total(|it| it.mrs)),
            ("counters", total(|it| it.counters)),
            ("protection domains", total(|it| it.pds)),
            ("address handles", total(|it| it.ahs)),
        ]);
    }
    if is_simulated || std::env::var_os("TEST_FAKE_CUDA_DIR").is_some() {
        let cuda = Controls::of_cuda();
        objects.extend([
            (ALLOCATIONS, cuda.count(c"allocations")),
            ("CUDA streams", cuda.count(c"streams")),
            ("references to CUDA contexts", cuda.count(c"context_references")),
        ]);
    }
    objects
}

fn heap_bytes() -> usize {
    // SAFETY: it takes nothing.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}
