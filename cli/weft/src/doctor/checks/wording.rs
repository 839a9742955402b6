//! What several checks use to put their problems into words.

/// Parts of the plugin's warnings, for problems that say the same with a closer look at the cause.
pub const NO_GPUDIRECT: &str = "GPUDirect is off for";
pub const CANNOT_OPEN: &str = "cannot open";

/// Gathers the names that share a text, in the order of first appearance.
pub fn grouped<K: PartialEq, N>(items: impl IntoIterator<Item = (K, N)>) -> Vec<(K, Vec<N>)> {
    let mut groups: Vec<(K, Vec<N>)> = Vec::new();
    for (key, name) in items {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, names)) => names.push(name),
            None => groups.push((key, vec![name])),
        }
    }
    groups
}
