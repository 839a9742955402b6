//! Runs the ranks of `weft accept`'s own parts, over the stand-ins for NCCL and CUDA.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use weft_tests::artifacts;

/// Returns the exit status, what it printed, and what the ranks of `communicators` did.
fn rehearse(parts: &str, fault: &str) -> (Option<i32>, String, String) {
    let (folder, built) = (tempfile::tempdir().unwrap(), artifacts::build(&["--workspace"], ""));
    symlink(built.join("libfake_cuda.so"), folder.path().join("libcuda.so.1")).unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let output = Command::new(built.join("weft"))
        .args("accept --one-gpu --hosts localhost,localhost --max-bytes 20K --logs logs".split(' '))
        .args(["--communicators", "5", "--soak", "1", "--timeout", "60", "--only"])
        .args(parts.split(' '))
        .args(["--env", &format!("MASTER_PORT={port}"), "--launcher"])
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/local-launcher"))
        .arg("--libnccl")
        .arg(built.join("libfake_nccl.so"))
        .env("LD_LIBRARY_PATH", folder.path())
        .env("FAKE_NCCL_FAULT", fault)
        .current_dir(&folder)
        .output()
        .unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let ranks = fs::read_to_string(folder.path().join("logs/communicators.out"));
    (output.status.code(), printed, ranks.unwrap_or_default())
}

#[test]
fn many_communicators_an_abort_and_a_soak_pass() {
    let (status, printed, ranks) = rehearse("communicators,abort,soak", "");
    assert!(status == Some(0) && printed.contains("3 of 3 passed"), "{printed}");
    // Each of five sizes, twice, on each of five communicators.
    assert!(ranks.contains("# 50 all-reduces were checked"), "{ranks}");
}

#[test]
fn one_wrong_sum_or_another_network_fails() {
    for (parts, fault, words) in [
        ("soak --soak 50", "stale", "all-reduce 105 of 20 KiB gave 5120 wrong values"),
        ("communicators", "fallback", "FAIL communicators: not EFA: NCCL used Socket"),
    ] {
        let (status, printed, _) = rehearse(parts, fault);
        assert!(status == Some(1) && printed.contains(words), "{printed}");
    }
}
