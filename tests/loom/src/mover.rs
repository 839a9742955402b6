//! The GPU thread's tickets. Loom fails a test whose accesses to a cell are not ordered.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use crate::tickets::Tickets;

/// Runs two jobs in two batches, each on its own block, while the owner reuses those that are done.
fn check(job: fn(&Cell<u64>), reuse: fn(&Cell<u64>)) {
    loom::model(move || {
        // Loom's threads all run on one real thread, and `Rc` adds no ordering of its own.
        let shared = Rc::new((Tickets::default(), [Cell::new(0), Cell::new(0)]));
        let theirs = Rc::clone(&shared);
        let mover = thread::spawn(move || {
            let (tickets, blocks) = &*theirs;
            for block in blocks {
                job(block);
                tickets.complete(1);
            }
        });
        let (tickets, blocks) = &*shared;
        for (ticket, block) in (1..).zip(blocks) {
            while tickets.completed() < ticket {
                thread::yield_now();
            }
            reuse(block);
        }
        mover.join().unwrap();
    });
}

#[test]
fn a_completed_download_can_be_read() {
    check(|block| block.set(7), |block| assert_eq!(block.get(), 7));
}

#[test]
fn the_source_of_a_completed_upload_can_be_overwritten() {
    check(|block| assert_eq!(block.get(), 0), |block| block.set(7));
}
