//! A wire on which time passes only in steps that a program asks for, so that the program's results
//! are repeatable.

use std::collections::VecDeque;

/// The packets that are in flight, oldest first.
pub struct Steps<T> {
    /// Each packet, with the step that ends its trip.
    travelling: VecDeque<(u64, T)>,
    taken: u64,
    trip_steps: u32,
}

impl<T> Default for Steps<T> {
    fn default() -> Self {
        Self { travelling: VecDeque::new(), taken: 0, trip_steps: 1 }
    }
}

impl<T> Steps<T> {
    pub fn start(&mut self, packet: T) {
        self.travelling.push_back((self.taken + u64::from(self.trip_steps), packet));
    }

    /// Takes one step, and returns the packets that arrive with it. Later trips take `trip_steps`.
    pub fn step(&mut self, trip_steps: u32) -> Vec<T> {
        self.taken += 1;
        self.trip_steps = trip_steps;
        let arrived = self.travelling.iter().take_while(|(end, _)| *end <= self.taken).count();
        self.travelling.drain(..arrived).map(|(_, packet)| packet).collect()
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(&T) -> bool) {
        self.travelling.retain(|(_, packet)| keeps(packet));
    }

    /// Returns every packet that is still in flight.
    pub fn finish(self) -> impl Iterator<Item = T> {
        self.travelling.into_iter().map(|(_, packet)| packet)
    }
}
