//! A wire on which time passes in steps that a program asks for, so that what it finds repeats.

use std::collections::VecDeque;

/// What is on its way, oldest first.
pub struct Steps<T> {
    /// Each with the step that ends its trip.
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

    /// Gives what arrives with this step. What starts from now on takes `trip_steps`.
    pub fn step(&mut self, trip_steps: u32) -> Vec<T> {
        self.taken += 1;
        self.trip_steps = trip_steps;
        let arrived = self.travelling.iter().take_while(|(end, _)| *end <= self.taken).count();
        self.travelling.drain(..arrived).map(|(_, packet)| packet).collect()
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(&T) -> bool) {
        self.travelling.retain(|(_, packet)| keeps(packet));
    }

    /// Gives all that is still on its way.
    pub fn finish(self) -> impl Iterator<Item = T> {
        self.travelling.into_iter().map(|(_, packet)| packet)
    }
}
