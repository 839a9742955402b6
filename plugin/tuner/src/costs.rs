//! NCCL's estimates for one collective, which a tuner edits. The cheapest entry wins.

use crate::names::Pair;

/// A row for each algorithm, with an entry for each protocol. A newer NCCL may have more of both.
pub struct Costs<'a> {
    entries: &'a mut [f32],
    columns: usize,
}

impl<'a> Costs<'a> {
    /// The cost of a choice that NCCL must not make. NCCL itself marks such a choice with -1, but
    /// NCCL 2.32 treats a -1 from a tuner as the lowest cost of all.
    pub const FORBIDDEN: f32 = 1e30;

    /// The table whose rows have `columns` entries each.
    pub fn new(entries: &'a mut [f32], columns: usize) -> Self {
        let rows = entries.len().checked_div(columns).unwrap_or(0);
        Self { entries: &mut entries[..rows * columns], columns }
    }

    /// The row, the column and the cost of each entry that neither NCCL nor a veto has struck.
    fn usable(&self) -> impl Iterator<Item = (usize, usize, f32)> {
        let entries = self.entries.iter().enumerate().filter(|&(_, &cost)| is_usable(cost));
        entries.map(|(at, &cost)| (at / self.columns, at % self.columns, cost))
    }

    /// The usable pairs, as a set of [bits](Pair::bit).
    pub fn usable_pairs(&self) -> u32 {
        let pairs = self.usable().filter_map(|(row, column, _)| Pair::from_numbers(row, column));
        pairs.map(Pair::bit).sum()
    }

    /// The pair that NCCL would take, and its cost.
    pub fn cheapest(&self) -> Option<(Option<Pair>, f32)> {
        let (row, column, cost) = self.usable().min_by(|a, b| a.2.total_cmp(&b.2))?;
        Some((Pair::from_numbers(row, column), cost))
    }

    /// The cost of `pair`, or `None` if the pair is not usable.
    pub fn of(&self, pair: Pair) -> Option<f32> {
        self.entries.get(self.place(pair)?).copied().filter(|&cost| is_usable(cost))
    }

    fn place(&self, pair: Pair) -> Option<usize> {
        let column = pair.protocol as usize;
        (column < self.columns).then_some(pair.algorithm as usize * self.columns + column)
    }

    /// Forbids the entries whose row and column `is_unsafe` picks.
    ///
    /// NCCL fails a collective that has no choice left. So if every usable entry is unsafe, nothing
    /// is forbidden and this returns false.
    pub fn strike(&mut self, is_unsafe: impl Fn(usize, usize) -> bool) -> bool {
        if self.usable().all(|(row, column, _)| is_unsafe(row, column)) {
            return self.usable().next().is_none();
        }
        for (at, cost) in self.entries.iter_mut().enumerate() {
            if is_usable(*cost) && is_unsafe(at / self.columns, at % self.columns) {
                *cost = Self::FORBIDDEN;
            }
        }
        true
    }

    /// Makes `pair` the cheapest entry if it is usable, but only by a little:
    /// `ncclGroupSimulateEnd` reports the cost, and NCCL compares it with the costs of kernels that
    /// are not in this table.
    pub fn prefer(&mut self, pair: Pair) {
        if let (Some(_), Some(at), Some((_, least))) =
            (self.of(pair), self.place(pair), self.cheapest())
        {
            self.entries[at] = least * 0.999;
        }
    }
}

fn is_usable(cost: f32) -> bool {
    (0.0..Costs::FORBIDDEN).contains(&cost)
}
