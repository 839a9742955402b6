//! How releases are written, and how each finds a plugin.

use std::ffi::OsStr;

use weft_tuner::{MAX_NAME_BYTES, Release};

fn names(minor: u8, value: Option<&str>) -> String {
    let entries = Release::series(minor).library_names("net", value.map(OsStr::new));
    let entries = entries.iter().map(|names| names.join(" or ".as_ref()).into_string().unwrap());
    entries.collect::<Vec<_>>().join("; ")
}

#[test]
fn each_form_counts_from_the_release_that_brought_it() {
    for (value, since, before, after) in [
        ("weft", 21, "libnccl-net-weft.so", "weft or libnccl-net-weft.so"),
        ("/a.so", 21, "libnccl-net-/a.so.so", "/a.so or libnccl-net-/a.so.so"),
        ("static", 22, "static or libnccl-net-static.so", ""),
        ("liba.so", 27, "liba.so or libnccl-net-liba.so.so", "liba.so"),
        ("/a,,/b", 27, "/a,,/b or libnccl-net-/a,,/b.so", "/a; /b"),
        ("", 27, "libnccl-net.so", ""),
        ("None", 28, "None or libnccl-net-None.so", ""),
    ] {
        assert_eq!(names(since - 1, Some(value)), before);
        assert_eq!(names(since, Some(value)), after);
    }
    assert_eq!(names(18, None), "libnccl-net.so");
    assert_eq!(names(30, Some(&format!("/{},/b", "a".repeat(MAX_NAME_BYTES)))), "/b");
}

#[test]
fn reads_versions_as_they_are_written() {
    for text in ["2.28.9", "v2.28.9-1", "2.28.9+cuda12.9"] {
        assert_eq!(text.parse().ok(), Release::from_code(22809));
    }
    for text in ["2.28", "2.28.9"] {
        assert_eq!(text.parse::<Release>().unwrap().to_string(), text);
    }
    for text in ["", "28", "2.17.1", "3.0", "2.x"] {
        assert!(text.parse::<Release>().is_err(), "{text}");
    }
}

#[test]
fn gin_came_in_the_middle_of_a_series() {
    let releases = [(27, 7), (28, 3), (28, 7), (29, 2)];
    assert_eq!(
        releases.map(|(minor, patch)| Release::new(minor, patch).has_gin()),
        [false, false, true, true]
    );
}
