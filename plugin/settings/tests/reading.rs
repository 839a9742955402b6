//! What users type, and what Weft makes of it.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::time::Duration;

use weft_settings::{Reading, Settings};

fn read(vars: &[(&str, &str)]) -> Reading {
    Settings::read(vars.iter().map(|&(name, value)| (name.into(), value.into())))
}

/// Reads one variable that must draw no comment.
#[track_caller]
fn accepted(name: &str, value: &str) -> Settings {
    let Reading { settings, errors, warnings } = read(&[(name, value)]);
    assert!(errors.is_empty() && warnings.is_empty(), "{value:?}: {errors:?} {warnings:?}");
    settings
}

/// Reads variables that must draw one warning and no error.
#[track_caller]
fn warned(vars: &[(&str, &str)]) -> (Settings, String) {
    let Reading { settings, errors, mut warnings } = read(vars);
    assert!(errors.is_empty() && warnings.len() == 1, "{vars:?}: {errors:?} {warnings:?}");
    (settings, warnings.remove(0))
}

/// Reads variables that must draw one error and change nothing.
#[track_caller]
fn refused(vars: &[(&str, &str)]) -> String {
    let Reading { settings, errors, warnings } = read(vars);
    assert!(errors.len() == 1 && warnings.is_empty(), "{vars:?}: {errors:?} {warnings:?}");
    assert_eq!(settings, Settings::default());
    errors[0].to_string()
}

#[test]
fn an_unrelated_environment_gives_the_defaults() {
    let defaults = Settings {
        tuner_file: None,
        disable_guard: Vec::new(),
        strict: false,
        abort_on_error: false,
        connect_timeout: Duration::from_secs(300),
        libfabric: None,
        cuda_driver: None,
        sysfs_root: "/sys".into(),
        rails: None,
        min_stripe_size: None,
        rail_threads: None,
        rail_thread_min_size: 12_288,
        max_rail_threads: None,
        eager_max_size: Some(8192),
        net_latency: None,
        use_low_latency_tc: true,
        low_latency_max_size: 0,
        receive_batch: 32,
        round_stripes_up: None,
        write_in_packets: None,
        eager_from_gpu: true,
        eager_behind_writes: None,
        peer_timeout: Duration::from_secs(60),
        checksum: false,
        disable_unsolicited_write: false,
        cq_read_count: 32,
        cq_size: 12288,
        max_queue_pairs: None,
        disable_status: false,
        status_dir: None,
        mr_cache_disable: false,
        disable_dmabuf: false,
        gdr_flush_disable: false,
        disable_gdr_required_check: false,
        cuda_trace: false,
        gdrcopy: None,
        disable_gdrcopy: false,
        gin_loopback: true,
        disable_gin_hang_warning: false,
        gda: None,
        gin_signal_batch: 1024,
        gin_doorbell_batch: 16,
        gin_get_by_read: true,
        exclude_tcp_if: vec!["lo".into(), "docker0".into()],
        use_ipv6_tcp: false,
    };
    for name in ["NCCL_DEBUG", "WEFTED", "MY_WEFT_RAILS", "WEFT_PUBLISHED"] {
        assert_eq!(accepted(name, "4"), defaults);
    }
}

#[test]
fn each_alias_sets_what_its_own_name_sets() {
    for (alias, name, value) in [
        ("ABORT_ON_ERROR", "ABORT_ON_ERROR", "1"),
        ("CQ_READ_COUNT", "CQ_READ_COUNT", "4"),
        ("CQ_SIZE", "CQ_SIZE", "8192"),
        ("DISABLE_DMABUF", "DISABLE_DMABUF", "1"),
        ("DISABLE_GDR_REQUIRED_CHECK", "DISABLE_GDR_REQUIRED_CHECK", "1"),
        ("EAGER_MAX_SIZE", "EAGER_MAX_SIZE", "-1"),
        ("EXCLUDE_TCP_IF", "EXCLUDE_TCP_IF", "eth1"),
        ("FORCE_NUM_RAILS", "RAILS", "2"),
        ("GDR_FLUSH_DISABLE", "GDR_FLUSH_DISABLE", "1"),
        ("MIN_STRIPE_SIZE", "MIN_STRIPE_SIZE", "4096"),
        ("MR_CACHE_DISABLE", "MR_CACHE_DISABLE", "1"),
        ("NET_LATENCY", "NET_LATENCY", "35"),
        ("USE_IPV6_TCP", "USE_IPV6_TCP", "1"),
        ("USE_LOW_LATENCY_TC", "USE_LOW_LATENCY_TC", "0"),
    ] {
        let settings = accepted(&format!("OFI_NCCL_{alias}"), value);
        assert_eq!(settings, accepted(&format!("WEFT_{name}"), value));
        assert_ne!(settings, Settings::default());
    }
}

#[test]
fn flags_take_the_usual_words() {
    for value in ["1", "true", "TRUE", "ON", "Yes", "y", "enabled"] {
        assert!(accepted("WEFT_STRICT", value).strict);
    }
    for value in ["0", "False", "off", "NO", "n", "disable"] {
        assert!(!accepted("WEFT_USE_LOW_LATENCY_TC", value).use_low_latency_tc);
    }
}

#[test]
fn sizes_take_units_fractions_and_hexadecimal() {
    let size = |value| accepted("WEFT_MIN_STRIPE_SIZE", value).min_stripe_size.unwrap();
    for value in ["65536", "+65536", "065536", "65_536", "0x10000", "64K", "64KiB", "64 kb"] {
        assert_eq!(size(value), 65536, "{value}");
    }
    assert_eq!([size("1.5M"), size(".5k"), size("0X1aB")], [1_572_864, 512, 0x1ab]);
    assert_eq!([size("128B"), size("1GiB")], [128, 1 << 30]);
}

#[test]
fn times_are_seconds_unless_they_have_a_unit() {
    let milliseconds = |value| accepted("WEFT_CONNECT_TIMEOUT", value).connect_timeout.as_millis();
    assert_eq!(
        ["30", "30s", "500ms", "2m", "2 min", "0.25", "1.5h", "1MS"].map(milliseconds),
        [30_000, 30_000, 500, 120_000, 120_000, 250, 5_400_000, 1]
    );
}

#[test]
fn optional_settings_have_a_word_for_no_value() {
    let rails = |value| accepted("WEFT_RAILS", value).rails;
    assert_eq!(["0", "00", "AUTO", "1", "8"].map(rails), [None, None, None, Some(1), Some(8)]);
    let eager = |value| accepted("WEFT_EAGER_MAX_SIZE", value).eager_max_size;
    assert_eq!(["-1", "Off", "0", "4K"].map(eager), [None, None, Some(0), Some(4096)]);
    let latency = |value| accepted("WEFT_NET_LATENCY", value).net_latency;
    assert_eq!(["auto", "-1.0"].map(latency), [None, None]);
    assert_eq!(["0", "7.5", "75 us", "1e2"].map(latency), [0.0, 7.5, 75.0, 100.0].map(Some));
}

#[test]
fn interfaces_are_split_at_commas_and_spaces() {
    let names = |value| accepted("WEFT_EXCLUDE_TCP_IF", value).exclude_tcp_if;
    assert_eq!(names("eth0.7, br-a1 ib0,,"), ["eth0.7", "br-a1", "ib0"]);
    assert!(names("None").is_empty());
}

#[test]
fn spaces_quotes_and_line_ends_are_dropped() {
    for value in [" 4 ", "\t4", "4\r", "4\r\n", "\"4\"", "'4'", "\"4\"\r", " '\" 4\"' "] {
        assert_eq!(accepted("WEFT_RAILS", value).rails, Some(4), "{value:?}");
    }
    assert_eq!(accepted("WEFT_LIBFABRIC", "\"/a b/c.so\"\r").libfabric, Some("/a b/c.so".into()));
}

#[test]
fn an_empty_value_is_unset() {
    for value in ["", " ", "\r", "\"\"", "' '"] {
        for name in ["WEFT_SYSFS_ROOT", "WEFT_RAILS", "WEFT_UNKNOWN", "OFI_NCCL_PROTOCOL"] {
            assert_eq!(accepted(name, value), Settings::default());
        }
        let reading = read(&[("WEFT_RAILS", value), ("OFI_NCCL_FORCE_NUM_RAILS", "2")]);
        assert_eq!((reading.settings.rails, reading.warnings.len()), (Some(2), 0));
    }
}

#[test]
fn bad_values_are_refused() {
    let overflow = "9".repeat(60);
    let cases: [(&str, &[&str]); 8] = [
        ("WEFT_STRICT", &["2", "-1", "maybe", "tru", "\"1", "1 1"]),
        ("WEFT_RAILS", &["9", "-1", "1.5", "four", "4x", "1,2", "18446744073709551617", "٤"]),
        ("WEFT_MIN_STRIPE_SIZE", &["127", "1025M", "K", "0x", "0x1K", "1.3K", "1.2.3", &overflow]),
        ("WEFT_EAGER_MAX_SIZE", &["8193", "-2", "on", "--1", "_", ".", "17179869184G"]),
        ("WEFT_NET_LATENCY", &["-2", "nan", "inf", "-inf", "1e99", "5ms"]),
        ("WEFT_CONNECT_TIMEOUT", &["0", "-5", "25h", "0.5ms", "1m30s", "1d", &overflow]),
        ("WEFT_CQ_SIZE", &["4095", "1048577", "8KiB"]),
        ("WEFT_EXCLUDE_TCP_IF", &["^eth0", "lo,veth*", "lo;eth0"]),
    ];
    for (name, values) in cases {
        for value in values {
            assert!(refused(&[(name, value)]).starts_with(name));
        }
    }
}

#[test]
fn an_error_names_the_variable_the_value_and_what_is_allowed() {
    assert_eq!(
        refused(&[("WEFT_RAILS", "9")]),
        "WEFT_RAILS=\"9\" is not valid: expected a number from 1 to 8, or auto or 0"
    );
    assert_eq!(
        refused(&[("OFI_NCCL_MIN_STRIPE_SIZE", "big")]),
        "OFI_NCCL_MIN_STRIPE_SIZE=\"big\" is not valid: expected a size in bytes from 128 to 1GiB, or auto"
    );
}

#[test]
fn every_bad_value_is_reported_and_good_ones_are_kept() {
    let reading = read(&[("WEFT_RAILS", "x"), ("WEFT_STRICT", "1"), ("WEFT_CQ_READ_COUNT", "0")]);
    let variables: Vec<_> = reading.errors.iter().map(|error| &error.variable).collect();
    assert_eq!(variables, ["WEFT_RAILS", "WEFT_CQ_READ_COUNT"]);
    assert!(reading.settings.strict);
}

#[test]
fn only_paths_may_be_other_than_utf8() {
    let odd = || OsString::from_vec(b"/a\xff".to_vec());
    let reading = Settings::read([
        ("WEFT_SYSFS_ROOT".into(), odd()),
        ("WEFT_RAILS".into(), odd()),
        ("WEFT_EXCLUDE_TCP_IF".into(), OsString::from_vec(b"eth\xff".to_vec())),
        (odd(), odd()),
    ]);
    assert_eq!(reading.settings.sysfs_root.as_os_str().as_bytes(), b"/a\xff");
    let values: Vec<_> = reading.errors.iter().map(|error| &error.value).collect();
    assert_eq!(values, ["/a\\xff", "eth\\xff"]);
}

#[test]
fn an_alias_out_of_range_is_clamped_with_a_warning() {
    let (settings, warning) = warned(&[("OFI_NCCL_EAGER_MAX_SIZE", "16384")]);
    assert_eq!(settings.eager_max_size, Some(8192));
    assert!(warning.starts_with("OFI_NCCL_EAGER_MAX_SIZE=\"16384\" is read as 8KiB"), "{warning}");

    let nearest = |name: &str, value| warned(&[(&format!("OFI_NCCL_{name}"), value)]).0;
    assert_eq!(nearest("EAGER_MAX_SIZE", "-5").eager_max_size, None);
    assert_eq!(nearest("MIN_STRIPE_SIZE", "0").min_stripe_size, Some(128));
    assert_eq!(nearest("MIN_STRIPE_SIZE", "18446744073709551615").min_stripe_size, Some(1 << 30));
    assert_eq!(nearest("FORCE_NUM_RAILS", "16").rails, Some(8));
    assert_eq!(nearest("CQ_SIZE", "1024").cq_size, 4096);
    assert_eq!(nearest("CQ_READ_COUNT", "1000").cq_read_count, 256);
    assert_eq!(nearest("NET_LATENCY", "-3").net_latency, None);
    assert_eq!(nearest("EXCLUDE_TCP_IF", "lo,veth*").exclude_tcp_if, ["lo"]);
    assert!(nearest("DISABLE_DMABUF", "2").disable_dmabuf);
}

#[test]
fn a_name_overrules_its_alias() {
    for other in ["4", "nonsense"] {
        let (settings, warning) =
            warned(&[("OFI_NCCL_FORCE_NUM_RAILS", other), ("WEFT_RAILS", "2")]);
        assert_eq!(settings.rails, Some(2));
        assert_eq!(
            warning,
            format!("WEFT_RAILS=\"2\" overrules OFI_NCCL_FORCE_NUM_RAILS=\"{other}\"")
        );
    }
    refused(&[("OFI_NCCL_FORCE_NUM_RAILS", "4"), ("WEFT_RAILS", "nonsense")]);
}

#[test]
fn two_spellings_of_one_value_do_not_disagree() {
    let reading = read(&[("WEFT_MIN_STRIPE_SIZE", "64K"), ("OFI_NCCL_MIN_STRIPE_SIZE", "65536")]);
    assert_eq!((reading.settings.min_stripe_size, reading.warnings.len()), (Some(65536), 0));
}

#[test]
fn the_first_of_two_entries_counts() {
    assert_eq!(read(&[("WEFT_RAILS", "2"), ("WEFT_RAILS", "4")]).settings.rails, Some(2));
}

#[test]
fn a_misspelt_name_is_ignored_with_a_suggestion() {
    for (name, meant) in [
        ("WEFT_RAIL", "WEFT_RAILS"),
        ("WEFT_RIALS", "WEFT_RAILS"),
        ("weft_rails", "WEFT_RAILS"),
        ("WEFT_NUM_RAILS", "WEFT_RAILS"),
        ("WEFT_FORCE_NUM_RAILS", "WEFT_RAILS"),
        ("WEFT_DMABUF_DISABLE", "WEFT_DISABLE_DMABUF"),
        ("WEFT_DISABLE_MR_CACHE", "WEFT_MR_CACHE_DISABLE"),
        ("WEFT_TIMEOUT", "WEFT_CONNECT_TIMEOUT"),
        ("WEFT_LIBFABRIC_PATH", "WEFT_LIBFABRIC"),
    ] {
        let (settings, warning) = warned(&[(name, "1")]);
        assert_eq!(settings, Settings::default());
        assert_eq!(
            warning,
            format!("{name} is not a setting and is ignored; did you mean {meant}?")
        );
    }
}

#[test]
fn a_name_like_no_other_points_to_the_manual() {
    for name in ["WEFT_COLOUR", "WEFT_"] {
        assert!(warned(&[(name, "1")]).1.ends_with("configure-options.md lists the settings"));
    }
}

#[test]
fn ignored_aws_ofi_nccl_variables_share_one_line() {
    let (_, warning) = warned(&[
        ("OFI_NCCL_PROTOCOL", "RDMA"),
        ("OFI_NCCL_DISABLE_DMABUF", "1"),
        ("OFI_NCCL_NIC_DUP_CONNS", "2"),
    ]);
    assert_eq!(
        warning,
        "Weft ignores these aws-ofi-nccl variables: OFI_NCCL_NIC_DUP_CONNS, OFI_NCCL_PROTOCOL"
    );
}

#[test]
fn the_guard_is_disabled_by_name_or_as_a_whole_and_a_slip_is_an_error() {
    let read = |text: &str| Settings::read([("WEFT_DISABLE_GUARD".into(), text.into())]);
    let disabled = |text| read(text).settings.disable_guard;
    assert_eq!(disabled("PAT_averages, forgets-gin"), ["pat-averages", "forgets-gin"]);
    assert_eq!([disabled("1"), disabled("All")], [weft_settings::NCCL_FAULTS; 2]);
    assert!(disabled("off").is_empty() && read("none").errors.is_empty());
    assert!(read("pat").errors[0].allowed.contains("pat-averages"));
}
