//! A job's real shape: many communicators, many connections and many peers. Unlike the other fault
//! tests these keep the cores busy, so `scripts/test` gives them passes of their own.

mod orders;
mod sharing;
mod spreading;
mod stalls;
