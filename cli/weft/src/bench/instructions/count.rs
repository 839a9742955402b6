//! Reads callgrind's dumps, and assigns each instruction to the plugin, to libfabric or to neither.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The libraries whose work counts as their caller's, by how their names start. The loader is among
/// them for thread-local storage.
const RUNTIME: [&str; 8] =
    ["libc.so", "libc-", "libm.so", "libpthread", "librt", "libstdc++", "libgcc_s", "ld-linux"];
/// libfabric, and rdma-core beneath it.
const LIBFABRIC: [&str; 3] = ["libfabric.so", "libefa.so", "libibverbs.so"];

/// The instructions that a plugin executed, and that libfabric executed for it.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Count {
    /// Those in the plugin's file, and in its calls to the C and C++ runtime with all that they
    /// call.
    pub own: f64,
    /// Those in the plugin's file alone.
    pub own_object: f64,
    /// Those in libfabric and rdma-core, and in their calls to the runtime.
    pub libfabric: f64,
    /// `own` plus `libfabric`.
    pub total: f64,
    /// Those in the plugin's calls to other files, by file. They are left out of `own`.
    pub excluded: BTreeMap<String, f64>,
    /// How often the plugin called each function of libfabric.
    pub libfabric_calls: BTreeMap<String, f64>,
}

/// The call that a line of costs is for.
struct Call<'a> {
    object: &'a str,
    function: &'a str,
    times: f64,
}

impl Count {
    /// Reads a `dump`, for the plugin at `plugin`, and divides by `events`.
    pub fn read(dump: &str, plugin: &Path, events: usize) -> Self {
        let mut count = Self::default();
        let (mut object, mut callee, mut function, mut times) = ("", None, "", None);
        let number = |text: &str, index| text.split(' ').nth(index)?.parse::<f64>().ok();
        for line in dump.lines() {
            match line.split_once('=') {
                Some(("ob", name)) => object = name,
                Some(("cob", name)) => callee = Some(name),
                Some(("cfn", name)) => function = name,
                Some(("calls", text)) => times = Some(number(text, 0).unwrap_or(0.0)),
                // After `calls`, a line of costs is the whole cost of those calls.
                None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                    let call = times.take().map(|times| Call {
                        object: callee.take().unwrap_or(object),
                        function,
                        times,
                    });
                    let cost = number(line, 1).unwrap_or(0.0);
                    if Path::new(object) == plugin {
                        count.add_own(object, call, cost);
                    } else if is_among(object, &LIBFABRIC)
                        && call.is_none_or(|call| is_among(call.object, &RUNTIME))
                    {
                        count.libfabric += cost;
                    }
                }
                _ => {}
            }
        }
        count.total = count.own + count.libfabric;
        let Self { own, own_object, libfabric, total, excluded, libfabric_calls } = &mut count;
        let parts = excluded.values_mut().chain(libfabric_calls.values_mut());
        for figure in parts.chain([own, own_object, libfabric, total]) {
            *figure /= events as f64;
        }
        count
    }

    fn add_own(&mut self, plugin: &str, call: Option<Call>, cost: f64) {
        let Some(Call { object, function, times }) = call else {
            self.own += cost;
            self.own_object += cost;
            return;
        };
        if is_among(object, &RUNTIME) {
            self.own += cost;
        } else if object != plugin {
            *self.excluded.entry(file_name(object).into()).or_default() += cost;
        }
        if is_among(object, &LIBFABRIC) {
            *self.libfabric_calls.entry(function.into()).or_default() += times;
        }
    }
}

fn file_name(object: &str) -> &str {
    object.rsplit('/').next().unwrap_or(object)
}

fn is_among(object: &str, libraries: &[&str]) -> bool {
    libraries.iter().any(|start| file_name(object).starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runtime_counts_only_where_the_plugin_calls_it() {
        let dump = "events: Ir\nsummary: 9999\n\
            ob=/bin/weft\nfn=main\n0 7\ncob=/plugin.so\ncfn=isend\ncalls=2 0\n0 1160\n\
            ob=/plugin.so\nfn=isend\n3 60\n\
            cob=/lib/libc.so.6\ncfn=memcpy\ncalls=2 0\n4 20\n\
            cfn=post\ncalls=2 0\n5 1080\n\
            fn=post\n8 80\ncob=/sim.so\ncfn=write\ncalls=2 0\n9 1000\n\
            ob=/sim.so\nfn=write\n0 500\ncob=/lib/libc.so.6\ncfn=memcpy\ncalls=2 0\n0 500\n";
        let excluded = [("sim.so".into(), 500.0)].into();
        let expected =
            Count { own: 80.0, own_object: 70.0, total: 80.0, excluded, ..Count::default() };
        assert_eq!(Count::read(dump, Path::new("/plugin.so"), 2), expected);
    }

    #[test]
    fn libfabric_has_rdma_core_and_the_runtime_beneath_it_but_no_stand_in() {
        let dump = "ob=/plugin.so\nfn=isend\n0 10\n\
            cob=/lib/libfabric.so.1.32.0\ncfn=write\ncalls=3 0\n0 9300\n\
            ob=/lib/libfabric.so.1.32.0\nfn=write\n0 100\n\
            cfn=post\ncalls=3 0\n0 9200\n\
            fn=post\n0 20\ncob=/lib/libefa.so.1\ncfn=ring\ncalls=3 0\n0 180\n\
            cob=/rig/libfake_cuda.so\ncfn=cuMemcpy\ncalls=1 0\n0 9000\n\
            ob=/lib/libefa.so.1\nfn=ring\n0 150\ncob=/lib/libc.so.6\ncfn=lock\ncalls=3 0\n0 30\n\
            ob=/rig/libfake_cuda.so\nfn=cuMemcpy\n0 1000\n\
            cob=/lib/libc.so.6\ncfn=memcpy\ncalls=1 0\n0 8000\n";
        let count = Count::read(dump, Path::new("/plugin.so"), 1);
        assert_eq!((count.own, count.libfabric, count.total), (10.0, 300.0, 310.0));
        assert_eq!(count.libfabric_calls, [("write".into(), 3.0)].into());
    }
}
