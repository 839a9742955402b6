//! What several checks use to put their problems into words.

/// Phrases from the plugin's warnings. A check that has reported the same problem with its cause
/// uses them to hide the plugin's warning.
pub const NO_GPUDIRECT: &str = "GPUDirect is off for";
pub const CANNOT_OPEN: &str = "cannot open";

/// Groups the names that have the same key, in the order in which the keys first appear.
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
