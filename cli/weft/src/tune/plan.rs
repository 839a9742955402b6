//! What is to be timed.

use std::fmt;

use weft_tuner::{Collective, Shape};

use super::timing::Point;
use crate::size::Size;

/// A callback that is told which step is being done.
pub type Progress<'a> = &'a mut dyn FnMut(&str);

/// What to tune.
pub struct Plan {
    /// The sizes to time, in ascending order.
    pub sizes: Vec<usize>,
    pub collectives: Vec<Collective>,
    /// The time budget, in seconds.
    pub budget: f64,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, most] = [self.sizes[0], self.sizes[self.sizes.len() - 1]].map(Size);
        let names: Vec<_> = self.collectives.iter().map(ToString::to_string).collect();
        write!(f, "{} from {least} to {most} in {} s", names.join(","), self.budget)
    }
}

impl Plan {
    /// The points of each series. With many ranks, the smallest sizes round up to the same size,
    /// which is then timed once.
    pub fn points(&self, shapes: &[Shape]) -> Vec<Vec<Point>> {
        let mut all = Vec::new();
        for (group, shape) in shapes.iter().enumerate() {
            for &collective in &self.collectives {
                let parts = if collective == Collective::AllReduce { 1 } else { shape.ranks };
                let point =
                    |&size| Point { group, collective, bytes: Point::round_up(size, parts) };
                let mut points: Vec<_> = self.sizes.iter().map(point).collect();
                points.dedup();
                all.push(points);
            }
        }
        all
    }
}
